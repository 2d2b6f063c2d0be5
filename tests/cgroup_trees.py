"""Folders that look as /proc/self and the mounted cgroups do."""

V2 = [("/", "cgroup2", "rw,nsdelegate")]


def write_tree(folder, memberships, mounts, files):
    """The folder to use as `cgroups.PROCESS`. The paths of `files` start with a mount's number."""
    table = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for number, (root, kind, options) in enumerate(mounts):
        point = rf"{folder}/cgroup\040fs/{number}"
        table.append(f"3{number} 22 0:2{number} {root} {point} ro master:9 - {kind} none {options}")
    contents = {f"cgroup fs/{name}": text for name, text in files.items()}
    for name, text in {**contents, "cgroup": memberships, "mountinfo": "\n".join(table)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder
