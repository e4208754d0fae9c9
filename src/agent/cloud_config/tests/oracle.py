"""Runs just cloud-init's steps under test, with no data source."""

import json
import sys

from cloudinit import util
from cloudinit.config.cc_write_files import write_files
from cloudinit.handlers.jinja_template import render_jinja_payload


def run(data: str, instance_data: str, directory: str) -> list[str]:
    """Writes the files, all under `directory`, and returns bootcmd and runcmd as scripts."""
    if data.startswith("## template"):
        data = render_jinja_payload(data, "data", json.loads(instance_data))
    config = util.load_yaml(data)
    files = config.get("write_files") or []
    assert all(file["path"].startswith(directory) for file in files)
    for deferred in (False, True):
        write_files("oracle", [file for file in files if util.get_cfg_option_bool(file, "defer") == deferred], "")
    return [util.shellify(config.get(key) or [], add_header=False) for key in ("bootcmd", "runcmd")]


print(json.dumps(run(*sys.argv[1:4])))
