#!/usr/bin/env bash
# Runs gofmt and go vet on the one Go program that is ours.
set -euo pipefail
cd "$(dirname "$0")/.."

# shellcheck source=hack/provide.sh
source hack/provide.sh
# shellcheck source=hack/go-tools.sh
source hack/go-tools.sh

mkdir -p "$cache" .tools
need_go
unformatted=$(gofmt -l hack/tools)
[[ -z $unformatted ]] || die "run gofmt -w on $unformatted"
# With the flags of go_build, so that the two share what they compile.
CGO_ENABLED=0 go -C hack/tools/coredns vet -gcflags=all=-dwarf=false .
