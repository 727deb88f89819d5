"""A digest shows that a released folder is unchanged."""

from hashlib import sha256


def digest_of(folder):
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    parts = (each.relative_to(folder).as_posix().encode() + each.read_bytes() for each in files)
    return sha256(b"".join(parts)).hexdigest()
