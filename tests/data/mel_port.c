/* The start of a Realtime port: the prompt and the log-mel, a frame at a time.
 * mel_port AUDIO.wav DUMP DELAY_MS WINDOW_PERIOD */
#include <math.h>

#include "voxgate_tap.h"

enum { SIZE = 400, HOP = 160, BINS = 201, MELS = 128, TOKEN = 1280, MOST = 1 << 20 };
static const double PI = 3.14159265358979323846;
static int16_t heard[MOST];
static double filters[MELS][BINS], cosines[SIZE], sines[SIZE];

static double hertz_at(int edge) {
    double mel = edge * (15 + 27 * log(8.0) / log(6.4)) / (MELS + 1);
    return mel < 15 ? mel * 200 / 3 : 1000 * pow(6.4, (mel - 15) / 27);
}

static void make_tables(void) {
    for (int n = 0; n < SIZE; n++) cosines[n] = cos(2 * PI * n / SIZE), sines[n] = sin(2 * PI * n / SIZE);
    for (int mel = 0; mel < MELS; mel++) {
        double low = hertz_at(mel), middle = hertz_at(mel + 1), high = hertz_at(mel + 2);
        for (int bin = 0; bin < BINS; bin++) {
            double height = fmin((40 * bin - low) / (middle - low), (high - 40 * bin) / (high - middle));
            filters[mel][bin] = fmax(height, 0) * 2 / (high - low);
        }
    }
}

static void log_mel(const double *frame, float *out) {
    double power[BINS];
    for (int bin = 0; bin < BINS; bin++) {
        double real = 0, imaginary = 0;
        for (int n = 0; n < SIZE; n++)
            real += frame[n] * cosines[bin * n % SIZE], imaginary += frame[n] * sines[bin * n % SIZE];
        power[bin] = real * real + imaginary * imaginary;
    }
    for (int mel = 0; mel < MELS; mel++) {
        double energy = 1e-30;
        for (int bin = 0; bin < BINS; bin++) energy += filters[mel][bin] * power[bin];
        out[mel] = (float)((fmax(log10(energy), 1.5 - 8) + 4) / 4);
    }
}

int main(int count, char **arguments) {
    FILE *wav = count == 5 ? fopen(arguments[1], "rb") : NULL;
    if (!wav || fseek(wav, 44, SEEK_SET)) return 1;
    int samples = (int)fread(heard, sizeof *heard, MOST, wav);
    int delay = atoi(arguments[3]) / 80, period = atoi(arguments[4]);
    int tokens = 32 + (samples + TOKEN - 1) / TOKEN + delay + 11;
    make_tables();

    voxgate_tap *tap = voxgate_open(arguments[2]);
    for (int position = 0; position < 33 + delay; position++) {
        int32_t id = position ? 32 : 1;
        voxgate_ids(tap, "prompt.ids", &id, 1);
    }
    float row[MELS];
    for (int start = 0; start < tokens * TOKEN; start += HOP) {
        double frame[SIZE];
        for (int n = 0; n < SIZE; n++) {
            int at = start + n - SIZE / 2 - 32 * TOKEN;
            frame[n] = at >= 0 && at < samples ? heard[at] / 32768.0 * (1 - cos(2 * PI * n / period)) / 2 : 0;
        }
        log_mel(frame, row);
        voxgate_rows(tap, "enc.mel.in", row, 1, MELS);
    }

    /* These only exercise the header. */
    const int32_t ids[] = {1000, 1001};
    tap->streamed = 1;
    voxgate_logits(tap, 1, row, MELS);
    voxgate_logits(tap, 9, row, MELS);
    voxgate_ids(tap, "tokens", ids, 2);
    voxgate_text(tap, "a", 1);
    voxgate_text(tap, "b", 1);
    voxgate_close(tap);
    return 0;
}
