/* Dumps a port's gates for voxgate. C99 or C++, with only the standard library. MIT licence.
 *
 *     voxgate_tap *tap = voxgate_open(folder);        clears what a tap wrote there before
 *     voxgate_rows(tap, "enc.out", x, rows, width);   each call adds rows
 *     voxgate_logits(tap, step, logits, vocabulary);
 *     voxgate_ids(tap, "tokens", &token, 1);
 *     voxgate_text(tap, bytes, size);
 *     voxgate_close(tap);
 *
 * With a NULL folder every call does nothing. A write that fails ends the program, so that no dump is cut short
 * unnoticed. Use a tap from one thread at a time, on a little-endian machine.
 */
#ifndef VOXGATE_TAP_H
#define VOXGATE_TAP_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#ifdef _WIN32
#include <direct.h>
#define VOXGATE_MKDIR(path) _mkdir(path)
#else
#define VOXGATE_MKDIR(path) mkdir(path, 0777)
#endif

#define VOXGATE_WRITTEN ".voxgate-tap" /* lists the files that a run wrote, one on each line */

typedef struct {
    char name[64];
    size_t rows, width;
} voxgate_gate;

typedef struct {
    int streamed;  /* set it if the port decodes as the audio arrives */
    int last_step; /* up to which the logits of every step are kept */
    char folder[4096];
    voxgate_gate *gates;
    size_t count;
} voxgate_tap;

static inline void voxgate_require(int holds, const char *what, const char *name) {
    if (holds) return;
    fprintf(stderr, "voxgate_tap: %s: %s\n", name, what);
    exit(2);
}

static inline void voxgate_write(voxgate_tap *tap, const char *name, const char *suffix, const char *mode,
                                 const void *data, size_t size) {
    char path[4352];
    snprintf(path, sizeof path, "%s/%s%s", tap->folder, name, suffix);
    FILE *file = fopen(path, mode);
    voxgate_require(file && fwrite(data, 1, size, file) == size && fclose(file) == 0, "cannot be written", path);
}

/* Starts a file empty, and lists it for the next run to clear. One that is there already is somebody else's. */
static inline void voxgate_begin(voxgate_tap *tap, const char *name, const char *suffix) {
    char path[4352], line[80];
    struct stat found;
    snprintf(path, sizeof path, "%s/%s%s", tap->folder, name, suffix);
    voxgate_require(stat(path, &found) != 0, "exists, and no tap wrote it. Dump into an empty folder", path);
    int size = snprintf(line, sizeof line, "%s%s\n", name, suffix);
    voxgate_write(tap, VOXGATE_WRITTEN, "", "ab", line, (size_t)size);
    voxgate_write(tap, name, suffix, "wb", "", 0);
}

static inline voxgate_tap *voxgate_open(const char *folder) {
    if (!folder) return NULL;
    voxgate_tap *tap = (voxgate_tap *)calloc(1, sizeof *tap);
    voxgate_require(tap && strlen(folder) < sizeof tap->folder, "cannot be opened", folder);
    strcpy(tap->folder, folder);
    tap->last_step = 8;
    VOXGATE_MKDIR(folder);
    char path[4608], name[512];
    snprintf(path, sizeof path, "%s/" VOXGATE_WRITTEN, folder);
    FILE *written = fopen(path, "r");
    while (written && fgets(name, sizeof name, written)) {
        name[strcspn(name, "\r\n")] = 0;
        snprintf(path, sizeof path, "%s/%s", folder, name);
        if (name[0] && !strpbrk(name, "/\\")) remove(path);
    }
    if (written) fclose(written);
    voxgate_write(tap, VOXGATE_WRITTEN, "", "wb", "", 0);
    return tap;
}

static inline voxgate_gate *voxgate_find(voxgate_tap *tap, const char *name, size_t width) {
    for (size_t n = 0; n < tap->count; n++)
        if (!strcmp(tap->gates[n].name, name)) return &tap->gates[n];
    voxgate_require(strlen(name) < sizeof tap->gates->name && !strpbrk(name, "/\\ \r\n"), "is no gate's name", name);
    tap->gates = (voxgate_gate *)realloc(tap->gates, (tap->count + 1) * sizeof *tap->gates);
    voxgate_require(tap->gates != NULL, "out of memory", name);
    voxgate_gate *gate = &tap->gates[tap->count++];
    strcpy(gate->name, name);
    gate->rows = 0;
    gate->width = width;
    return gate;
}

/* `data` is [rows, width], with a row's values side by side. Give the mel as [frames, mels] too. */
static inline void voxgate_rows(voxgate_tap *tap, const char *name, const float *data, size_t rows, size_t width) {
    if (!tap || !rows) return;
    voxgate_gate *gate = voxgate_find(tap, name, width);
    voxgate_require(gate->width == width, "its width changed", name);
    if (!gate->rows) {
        voxgate_begin(tap, name, ".json");
        voxgate_begin(tap, name, ".f32");
    }
    gate->rows += rows;
    voxgate_write(tap, name, ".f32", "ab", data, rows * width * sizeof *data);
    char sidecar[80];
    int size = snprintf(sidecar, sizeof sidecar, "{\"shape\": [%zu, %zu]}\n", gate->rows, width);
    voxgate_write(tap, name, ".json", "wb", sidecar, (size_t)size);
}

/* For "prompt.ids" and "tokens". */
static inline void voxgate_ids(voxgate_tap *tap, const char *name, const int32_t *ids, size_t count) {
    for (size_t n = 0; n < count; n++) {
        float id = (float)ids[n];
        voxgate_rows(tap, name, &id, 1, 1);
    }
}

/* Those from which the port chooses its generated token number `step`, from 0. */
static inline void voxgate_logits(voxgate_tap *tap, int step, const float *logits, size_t vocabulary) {
    int is_late = step == 15 || step == 23 || step == 31; /* some faults of a KV cache show only then */
    if (!tap || (step > tap->last_step && !is_late)) return;
    char name[64];
    int size = snprintf(name, sizeof name, "%s.logits_raw", tap->streamed ? "stream" : "dec");
    if (step) snprintf(name + size, sizeof name - (size_t)size, ".gen%d", step);
    voxgate_rows(tap, name, logits, 1, vocabulary);
}

/* Adds to the transcript, in UTF-8. */
static inline void voxgate_text(voxgate_tap *tap, const char *bytes, size_t size) {
    if (!tap) return;
    if (!voxgate_find(tap, "text", 1)->rows++) voxgate_begin(tap, "text", ".txt");
    voxgate_write(tap, "text", ".txt", "ab", bytes, size);
}

static inline void voxgate_close(voxgate_tap *tap) {
    if (tap) free(tap->gates);
    free(tap);
}

#endif
