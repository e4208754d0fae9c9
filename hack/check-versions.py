#!/usr/bin/env python3
"""Checks the default versions: each is the newest patch of a supported series, and has no known vulnerability.

It reads them from src/artifacts/release.rs and the cluster template, and asks the projects' repositories and OSV.
It exits with 1 if a version is wrong, and with 2 if it could not find out.
"""

import argparse
import json
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
Version = tuple[int, ...]


@dataclass(frozen=True)
class Default:
    repository: str
    module: str
    version: Version
    # How many of the newest series get fixes. None where the project's RELEASES.md says so instead.
    maintained_series: int | None


def parse(text: str) -> Version:
    return tuple(int(number) for number in text.split("."))


def show(version: Version) -> str:
    return ".".join(map(str, version))


def find(pattern: str, path: str) -> str:
    found = re.search(pattern, (CHECKOUT / path).read_text())
    if not found:
        raise ValueError(f"{path} has nothing like {pattern}")
    return found[1]


def defaults() -> list[Default]:
    def constant(name: str) -> str:
        return find(rf'const {name}: \S+ = "?([\d.]+)', "src/artifacts/release.rs")

    def default(repository: str, version: str, maintained_series: int | None, suffix: str = "") -> Default:
        return Default(repository, f"github.com/{repository}{suffix}", parse(version), maintained_series)

    return [
        default("containerd/containerd", constant("CONTAINERD_BEFORE_1_35"), None, "/v2"),
        default("containerd/containerd", constant("CONTAINERD"), None, "/v2"),
        default("opencontainers/runc", constant("RUNC"), 2),
        default("containernetworking/plugins", constant("CNI_PLUGINS"), 1),
        default("kube-vip/kube-vip", find(r"kube-vip:v([\d.]+)", "config/templates/cluster-template.yaml"), 1),
        Default("kubernetes-sigs/cri-tools", "sigs.k8s.io/cri-tools", (1, int(constant("NEWEST_CRICTL_MINOR")), 0), 1),
    ]


def fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(url, data, timeout=60) as response:
        return str(response.read().decode())


def releases(github: str, repository: str) -> list[Version]:
    command = ["git", "ls-remote", "--tags", "--refs", f"{github}/{repository}"]
    tags = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return sorted(map(parse, re.findall(r"refs/tags/v(\d+\.\d+\.\d+)$", tags, re.MULTILINE)))


def end_of_life(table: str, series: Version) -> date:
    """From the row of containerd's RELEASES.md. A month without a day counts from its first."""
    row = re.search(rf"^\| \[{re.escape(show(series))}\]\S*\s*\|[^|]*\|[^|]*\|([^|]*)\|", table, re.MULTILINE)
    end = re.search(r"([A-Z][a-z]+),? (?:(\d+), )?(\d{4})", row[1]) if row else None
    if not end:
        raise ValueError(f"containerd's RELEASES.md gives no end of life for {show(series)}")
    return datetime.strptime(f"{end[1]} {end[2] or 1} {end[3]}", "%B %d %Y").date()


def faults(default: Default, sources: argparse.Namespace) -> Iterator[str]:
    published, series = releases(sources.github, default.repository), default.version[:2]
    if default.version not in published:
        yield "there is no such release"
    # crictl follows Kubernetes, whose table has only the first release of each series.
    newest = max((version for version in published if version[:2] == series), default=default.version)
    if newest > default.version and not default.module.endswith("cri-tools"):
        yield f"{show(newest)} is out"

    if default.maintained_series is None:
        end = end_of_life(fetch(f"{sources.raw}/{default.repository}/main/RELEASES.md"), series)
        if end <= date.today():
            yield f"its series reached its end of life on {end}"
    else:
        newer = sorted({version[:2] for version in published if version[:2] > series})
        if len(newer) >= default.maintained_series:
            yield f"its series is no longer maintained; {show(newer[-1])} is the newest"

    query = {"package": {"ecosystem": "Go", "name": default.module}, "version": show(default.version)}
    for vulnerability in json.loads(fetch(f"{sources.osv}/v1/query", query)).get("vulns", []):
        yield f"it has {', '.join([vulnerability['id'], *vulnerability.get('aliases', [])])}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--github", default="https://github.com", help="where the repositories are")
    parser.add_argument("--raw", default="https://raw.githubusercontent.com", help="where their files are")
    parser.add_argument("--osv", default="https://api.osv.dev", help="the vulnerability database")
    sources, status = parser.parse_args(), 0
    for default in defaults():
        try:
            found = list(faults(default, sources))
            status = max(status, 1 if found else 0)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            found, status = [f"NOT CHECKED: {error}"], 2
        print(f"{default.repository} {show(default.version)}: {'; '.join(found) or 'ok'}")
    return status


if __name__ == "__main__":
    sys.exit(main())
