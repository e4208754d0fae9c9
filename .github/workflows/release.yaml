# A tag vX.Y.Z builds the release, pushes its image and its chart to this repository's registry, and drafts its page.
# Run by hand, this only keeps the files as an artifact.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  linux:
    needs: ci
    runs-on: ubuntu-24.04
    outputs:
      image: ${{ steps.name.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crate's version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install Rust
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - name: Name the image
        id: name
        env:
          # Another name, under which you push the image yourself.
          OWN_IMAGE: ${{ vars.BYOH_IMAGE }}
        run: |
          version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
          echo "image=${OWN_IMAGE:-ghcr.io/${GITHUB_REPOSITORY,,}/byoh-controller-manager:v$version}" >>"$GITHUB_OUTPUT"
      - run: make release && hack/release/check.sh
        env:
          BYOH_IMAGE: ${{ steps.name.outputs.image }}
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

  registry:
    needs: [linux, macos]
    if: github.ref_type == 'tag' && vars.BYOH_IMAGE == ''
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: linux
          path: dist/release
      - name: Push the image and the chart
        env:
          BYOH_IMAGE: ${{ needs.linux.outputs.image }}
          TOKEN: ${{ github.token }}
        run: |
          # buildah and Helm both read Docker's logins.
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          hack/release/publish.sh "oci://ghcr.io/${GITHUB_REPOSITORY,,}/charts"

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
