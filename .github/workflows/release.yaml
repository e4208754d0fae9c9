# A tag vX.Y.Z builds the release and drafts its page. Run by hand, this only keeps the files as an artifact.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  # Empty leaves the default, localhost/byoh-controller-manager:vX.Y.Z. Nothing is pushed to a registry.
  BYOH_IMAGE: ${{ vars.BYOH_IMAGE }}

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  linux:
    needs: ci
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crate's version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install Rust
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: make release
      - run: hack/release/check.sh
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: dist/release/
          if-no-files-found: error

  macos:
    needs: ci
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: hack/release/macos.sh
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: dist/release/
          if-no-files-found: error

  publish:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Add the checksums of the macOS files
        run: |
          sha256sum byohctl_*_darwin_* >>SHA256SUMS
          sha256sum --check --quiet SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: ./*
      - name: Draft the release
        if: github.ref_type == 'tag'
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
