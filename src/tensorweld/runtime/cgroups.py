"""Finds the control groups, of version 1 or 2, that limit a process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups and of their visible ancestors, whose limits bind too."""
    groups = _memberships(process, controller)
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount.split()[3:5]
        # In a container, the mount may show only the part of the hierarchy below `root`.
        group = groups[kind]
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, level) for level in (inside, *inside.parents))


def _memberships(process: Path, controller: str) -> dict[str, PurePosixPath]:
    """The process's place in each hierarchy that has the controller, by the hierarchy's filesystem type."""
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return groups
