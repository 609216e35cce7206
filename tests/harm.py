"""The ways in which tests damage a stored file."""

HARMS = ["truncated", "zeroed", "one bit", "deleted"]


def harm(path, how, chance):
    data = bytearray(path.read_bytes())
    at = chance.randrange(len(data) * 3 // 4)  # the end of a RocksDB file is not all checked
    data[at] ^= 1 << chance.randrange(8)
    path.unlink()  # it may be a hard link
    if how != "deleted":
        changed = {"truncated": data[:at], "zeroed": bytes(len(data)), "one bit": data}
        path.write_bytes(changed[how])
