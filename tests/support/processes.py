import subprocess
import sys
import textwrap


def run_python(folder, code, *arguments, check=True):
    """Run `code` as a script in a new interpreter."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=folder)
    assert not check or result.returncode == 0, result.stderr
    return result
