LAB := $(or $(CARGO_TARGET_DIR),target)/debug/byoh-lab

.PHONY: help tools build dist crds chart reference templates lint test e2e vm-test chaos check-versions release release-check bench demo demo-shell demo-down

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

tools: ## Get the tools that the tests need, into a cache outside the checkout
	@hack/tools.sh
	@hack/cloud-init.sh

build: ## Build the binaries, unoptimised
	cargo build --workspace --locked

dist: ## Write a local clusterctl repository to dist/
	@hack/dist.sh

crds: ## Generate crds/ from the Rust types
	BYOH_UPDATE=1 cargo test --workspace --lib crds
	@$(MAKE) --no-print-directory chart

chart: ## Copy crds/ and the manifests in config/ into the chart
	rm -rf charts/byoh/manifests
	mkdir charts/byoh/manifests
	cp -r crds config/flow-control config/monitoring config/rbac config/webhook charts/byoh/manifests
	rm charts/byoh/manifests/*/kustomization.yaml

reference: ## Generate docs/reference/ from the CRDs and the flags
	BYOH_UPDATE=1 cargo test --workspace --lib the_reference_is_current

templates: tools dist ## Generate config/templates/ from its source
	BYOH_UPDATE=1 cargo test --workspace --locked --test integration -- templates::source

lint: ## Run the linters for Rust, its dependencies, shell, Python, Go and workflows
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	hack/deny.sh
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck -x
	git ls-files -z '*.py' | xargs -0 flake8 --max-line-length=120
	git ls-files -z '*.py' | xargs -0 mypy --strict --ignore-missing-imports --cache-dir=/dev/null
	hack/lint-go.sh
	@hack/release/tools.sh actionlint
	.tools/actionlint/actionlint

test: tools dist ## Run the unit and integration tests, and the README's story on real hosts
	cargo test --workspace --locked

e2e: tools dist ## Run the long tests on real hosts
	@hack/tools.sh oldest debian-13
	cargo test --workspace --locked --test integration -- --ignored --test-threads=1 --skip release_check e2e

vm-test: tools dist ## Run the demo, and hosts' whole lives, on Debian's own kernels under qemu; VM=NAME runs one
	@hack/tools.sh newest
	@hack/vm/tools.sh
	@hack/vm/arm64.sh
	@$(MAKE) --no-print-directory build
	cargo test --workspace --locked --test integration -- --ignored --test-threads=1 --nocapture vm::$(VM)

check-versions: ## Check that the default versions are the newest patches of supported series, with no known CVE
	hack/check-versions.py

chaos: tools dist ## Scale clusters over 20 agents under 1,000 faults
	BYOH_CHAOS_HOSTS=$${BYOH_CHAOS_HOSTS:-20} BYOH_CHAOS_FAULTS=$${BYOH_CHAOS_FAULTS:-1000} \
		cargo test --workspace --locked --test integration -- chaos::

release: dist ## Build the binaries, packages, images and manifests of a release into dist/release/
	@rm -rf dist/release
	@set -e; for arch in amd64 arm64; do \
		for step in binaries packages image; do echo "hack/release/$$step.sh $$arch"; hack/release/$$step.sh $$arch; done; \
	done
	hack/release/assemble.sh

release-check: tools release ## Install the release in each way that a new user would
	hack/release/check.sh
	hack/release/check-cargo.sh
	@hack/release/tools.sh release-host
	@hack/first-release.sh
	cargo test --workspace --locked --test integration -- --ignored --test-threads=1 release_check

bench: tools dist ## Measure the release's binaries against their goals; BENCH="--help" shows parts and sizes
	@hack/release/bench.sh $(BENCH)

demo: ## Build a real cluster from three lab hosts, and leave it running
	@hack/tools.sh lab
	@$(MAKE) --no-print-directory build dist
	@$(LAB) demo

demo-shell: ## Start a shell in the demo's network, or with HOST=host-1 on a host
	@if [ -x $(LAB) ]; then $(LAB) demo-shell $(HOST); else echo "No demo is running." >&2; exit 1; fi

demo-down: ## Remove the demo and all that it made
	@if [ -d .demo ]; then [ -x $(LAB) ] || $(MAKE) --no-print-directory build; $(LAB) demo-down; else echo "No demo is running."; fi
