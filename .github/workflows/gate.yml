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
        model: [tiny-2507, tiny-2602]
        clip: [short, long]
    env:
      MODEL: ${{ matrix.model }}
      CLIP: clips/${{ matrix.clip }}.wav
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
      - name: Make the model and the clips
        run: |
          voxgate convert "$MODEL" -o model.gguf
          voxgate fixture clips clips
      - name: Run the port # CHANGE: your own program, dumping its gates into dump/
        run: voxgate transcribe model.gguf "$CLIP" --dump dump
      - name: Judge it
        run: |
          voxgate check "$MODEL" --gguf model.gguf --candidate dump --audio "$CLIP" --arithmetic f32 \
            --markdown reports/summary.md --html reports/report.html --junit reports/junit.xml
      - name: Show the verdict
        if: always()
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: voxgate-${{ matrix.model }}-${{ matrix.clip }}
          path: reports
