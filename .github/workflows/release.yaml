name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write # The release's page.
      packages: write # The images and the chart.
      id-token: write # Signing, with no key to keep.
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Fetch the tools
        run: |
          pip install py-rattler
          hack/scripts/release.sh tools >>"$GITHUB_PATH"
      - name: Build
        run: >
          hack/scripts/release.sh build "$GITHUB_REF_NAME"
          --build-arg BASE=docker.io/library/python:3.12-slim
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Publish the images and the chart
        env: {TOKEN: "${{ github.token }}"}
        run: |
          crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          hack/scripts/release.sh publish "$GITHUB_REF_NAME" "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
      - name: Sign
        run: hack/scripts/release.sh sign
      - name: Publish the files
        env: {GH_TOKEN: "${{ github.token }}"}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes build/release/files/*
