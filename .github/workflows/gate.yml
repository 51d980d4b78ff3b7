# Gates a Voxtral port. To use it in your own repository, copy it and change the two marked steps.
name: gate
on: [push, pull_request]
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { model: sharp-2507, options: "--max-tokens {max_tokens}" }
          - { model: sharp-2602, options: "--delay-ms {delay_ms}" }
    env:
      MODEL: ${{ matrix.model }}
      OPTIONS: ${{ matrix.options }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: .github/workflows/gate.yml
      - name: Install PyTorch without CUDA
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install voxgate # CHANGE: pip install "git+<voxgate's URL>@<commit>"
        run: pip install .
      - name: Gate the port # CHANGE: build your own program, and name it in --run
        run: |
          voxgate check "$MODEL" --run "voxgate transcribe {gguf} {audio} --dump {dump} $OPTIONS" \
            --thorough --arithmetic f32 \
            --markdown reports/summary.md --html reports/report.html --junit reports/junit.xml
      - name: Show the verdict
        if: always()
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: voxgate-${{ matrix.model }}
          path: reports
