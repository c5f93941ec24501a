import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import lock
from tests.support.processes import ROOT


def test_the_locks_pin_every_requirement_with_hashes_and_name_no_address():
    files = {path.name: lock.read(path.name) for path in lock.LOCKS.glob("*.txt")}
    entries = [entry for name, pins in files.items() if name != lock.CONSTRAINTS for entry in pins.values()]
    assert all("--hash=sha256:" in entry and "://" not in entry for entry in entries)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {f"{extra}.txt": wanted for extra, wanted in project["optional-dependencies"].items()}
    for name, wanted in (groups | {"torch.txt": project["dependencies"]}).items():
        pins = [Requirement(pin) for pin in files[name] | files["base.txt"]]
        for need in map(Requirement, wanted):
            versions = [str(pin.specifier)[2:] for pin in pins if pin.name == canonicalize_name(need.name)]
            assert versions and all(need.specifier.contains(it, prereleases=True) for it in versions), need
