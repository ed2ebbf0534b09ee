"""Damage for valid files: to their bytes, or to their words and numbers."""

import os
import re

# HFVISION_FUZZ=40 tries forty times as many cases. HFVISION_FUZZ_SEED chooses other ones.
ROUNDS = int(os.environ.get("HFVISION_FUZZ", "1"))
SEED = int(os.environ.get("HFVISION_FUZZ_SEED", "0"))

_TOKEN = re.compile(rb'"[^"\n]*"|-?\d+(?:\.\d+)?|\w+|\S')
_NUMBERS = b"0 -1 1 2 0.5 -0.0 1e-320 255 65536 999999 4294967296 99999999999999 1e39 1e308 1e999 nan".split()
_WORDS = [
    *_NUMBERS,
    *(b'"%s"' % word for word in (b"", b" ", b"nan", b"inf", b"12", b"../x", b"\\ud800", b"\\u0000", b"\\U99999999")),
    *b"null true [] {} [[]] [null] [1] {a:b} [ { \" ' , : # < &a; *a &a ~ .. / \\ \xff \0 \xc2\xb2".split(),
    *(b"", b"\n", b"9" * 30, b"9" * 5000, b"[" * 2000, b'{"counts": "0", "size": [24, 40]}', b'{"counts": []}'),
]


def damage_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 5))):
        at = random.randrange(min(len(data), random.choice((16, 200, len(data)))) + 1)
        new = random.choice((b"\0" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0", b"\1", random.randbytes(1)))
        match random.randrange(8):
            case 0:
                del data[random.randrange(len(data) + 1) :]
            case 1:
                del data[at : at + random.randrange(1, 9)]
            case 2:
                data[at:at] = new
            case _:
                data[at : at + len(new)] = new
    return bytes(data)


def damage_tokens(data, random):
    for _ in range(random.choice((1, 1, 2, 3))):
        if tokens := list(_TOKEN.finditer(data[:3000])):
            numbers, words = [token for token in tokens if token[0][:1].isdigit()], _WORDS
            if numbers and random.random() < 0.4:  # these leave the syntax whole, and so reach further
                tokens, words = numbers, _NUMBERS
            token = random.choice(tokens)
            new = random.choice(tokens)[0] if random.random() < 0.2 else random.choice(words)
            data = data[: token.start()] + new + data[token.end() :]
    return data
