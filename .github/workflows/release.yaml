name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make check-tag TAG="$GITHUB_REF_NAME"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make static
      - run: target/static/release/${{ matrix.arch }}/hookway --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/static/release/${{ matrix.arch }}/hookway
          if-no-files-found: error

  publish:
    needs: [ci, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      MAINTAINER: ${{ github.repository_owner }} <${{ github.repository_owner }}@users.noreply.github.com>
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          path: target/static/release
      # An artifact loses its permissions.
      - run: chmod +x target/static/release/*/hookway
      - run: make pack ARCHES="amd64 arm64"
      # skopeo and Helm both read Docker's credentials.
      - run: echo "$GH_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
      - run: make push ARCHES="amd64 arm64" REGISTRY="ghcr.io/$GITHUB_REPOSITORY_OWNER"
      - run: make github-release TAG="$GITHUB_REF_NAME"
