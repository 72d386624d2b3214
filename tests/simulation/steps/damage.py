"""Damaging a replica's files."""


def flip_a_bit(disk, files):
    path = middle(files, ".segment")
    disk.flip_bit(path, disk.size(path) // 2)


def cut_a_segment_short(disk, files):
    path = middle(files, ".segment")
    disk.cut_short(path, disk.size(path) // 2)


def remove_a_segment(disk, files):
    disk.delete(middle(files, ".segment"))


def damage_the_checkpoint(disk, files):
    path = middle(files, ".checkpoint")
    disk.flip_bit(path, disk.size(path) // 2)


def middle(files, suffix):
    chosen = [path for path in files if path.endswith(suffix)]
    return chosen[len(chosen) // 2]
