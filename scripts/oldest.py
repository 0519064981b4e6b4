"""Print what the tests need, one requirement a line, with each lower bound in setup.cfg made an exact pin."""

import re
from configparser import ConfigParser
from pathlib import Path

config = ConfigParser()
config.read(Path(__file__).parents[1] / "setup.cfg", encoding="utf-8")
requirements = config["options"]["install_requires"] + config["options.extras_require"]["dev"]
print(re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", requirements).strip())
