import pytest

import hfvision
from hfvision import Loader
from hfvision.loader.distributed import ranks_per_machine
from tests.support.batches import keys
from tests.support.processes import run_python


def set_variables(monkeypatch, text):
    for pair in text.split():
        monkeypatch.setenv(*pair.split("="))


def test_without_a_process_group_the_variables_split_the_data_aloud(shard_dir, monkeypatch):
    stream = hfvision.stream(shard_dir, "train")
    set_variables(monkeypatch, "RANK=1 WORLD_SIZE=3")
    with pytest.warns(UserWarning, match="share 1 of 3"):
        assert keys(Loader(stream, 2)) == keys(Loader(stream, 2, rank=1, world_size=3))
    assert len(keys(Loader(stream, 2, world_size=1))) == 23


def test_tasks_of_slurm_without_a_process_group_are_told(shard_dir, monkeypatch):
    set_variables(monkeypatch, "SLURM_PROCID=2 SLURM_NTASKS=4")
    with pytest.warns(UserWarning, match="each of SLURM's 4 tasks gets all the data"):
        assert len(keys(Loader(hfvision.stream(shard_dir, "train"), 2))) == 23


@pytest.mark.parametrize(
    ("variables", "world_size", "expected"),
    [
        ("", 32, 1),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=32", 32, 8),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=32", 16, 4),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=32 SLURM_NTASKS=4 SLURM_NTASKS_PER_NODE=1", 32, 8),
        ("SLURM_NTASKS=32 SLURM_TASKS_PER_NODE=8(x4)", 32, 8),
        ("SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=1(x4) SLURM_NNODES=4", 32, 8),
        ("SLURM_NNODES=4", 32, 8),
        ("OMPI_COMM_WORLD_SIZE=32 OMPI_COMM_WORLD_LOCAL_SIZE=4", 32, 4),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=32", 1, 1),
    ],
)
def test_the_ranks_of_a_machine(monkeypatch, variables, world_size, expected):
    set_variables(monkeypatch, variables)
    assert ranks_per_machine(world_size) == expected


@pytest.mark.slow
def test_workers_tiles_and_the_cache_work_under_a_limit_on_file_sizes(shard_dir, tmp_path):
    code = """
        import resource, sys, hfvision
        from hfvision import transforms as T

        def sums(stream):
            return [int(batch.images.sum()) for batch in hfvision.Loader(stream, 4, 2)]

        if __name__ == "__main__":
            expected = sums(hfvision.stream(sys.argv[1], "train").tile(24).shuffle())
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))
            stream = hfvision.stream(sys.argv[1], "train")
            print(sums(stream.tile(24).shuffle()) == sums(stream.cache().tile(24).shuffle()) == expected)
            sums(stream.map(T.Resize((1500, 1500))))
    """
    result = run_python(tmp_path, code, shard_dir, check=False)
    assert result.stdout == "True\n" and "The cache ends at 20,000,000 bytes" in result.stderr
    assert "Raise `ulimit -f`" in result.stderr and "File too large" not in result.stderr


def test_accelerate_is_told_the_padding_of_an_epoch_that_was_resumed_with_other_steps(shard_dir):
    from accelerate.state import GradientState

    stream = hfvision.stream(shard_dir, "train")
    stopped = Loader(stream, 2)
    next(iter(stopped))
    resumed = Loader(stream, 4, rank=0, world_size=2)
    resumed.load_state_dict(stopped.state_dict())
    remainders = [GradientState().remainder for _ in resumed]
    assert remainders == [5, 5, 5]  # 21 samples are left, for steps of 8
