"""Exit with 0 where this Python has all that setup.cfg asks for: ``python scripts/is_ready.py [EXTRA]``."""

import sys
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement  # comes with nibabel, so failing here rightly means "not ready"


def is_met(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


config = ConfigParser()
config.read(Path(__file__).parents[1] / "setup.cfg", encoding="utf-8")
lists = [config["options"]["install_requires"], *(config["options.extras_require"][extra] for extra in sys.argv[1:])]
missing = [line for lines in lists for line in lines.splitlines() if line and not is_met(Requirement(line))]
sys.exit(f"missing: {', '.join(missing)}" if missing else 0)
