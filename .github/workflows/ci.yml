name: CI

on:
  push:
    branches: [main]
  pull_request:
  # The SDKs change often, and interception depends on how they are built.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # Debian packages Chromium as a program; Ubuntu only as a snap.
    container: python:3.11-bookworm
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: bash .ci/run

  matrix:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/matrix
