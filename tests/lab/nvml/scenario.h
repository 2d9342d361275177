/* Looks up answers in the file that GPU_SCENARIO names. It is read at every call, so a test can change it.
 *
 * A line is "KEY VALUE" for the machine, or "N.KEY VALUE" for GPU N, where N or KEY may be *. The last that fits wins.
 * In place of a value, "error CODE", "hang" or "crash" makes the call do that. A key without a line is not supported.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MACHINE = -1, NOT_SUPPORTED = 3, LONGEST = 256 };

static int fits(const char *name, int gpu, const char *key) {
    const char *dot = strchr(name, '.');
    if (gpu == MACHINE || !dot) return gpu == MACHINE && !strcmp(name, key);
    return (name[0] == '*' || atoi(name) == gpu) && (!strcmp(dot + 1, "*") || !strcmp(dot + 1, key));
}

static int text(int gpu, const char *key, char *value) {
    char line[LONGEST], name[LONGEST], rest[LONGEST], found[LONGEST] = "error 3";
    FILE *file = fopen(getenv("GPU_SCENARIO"), "r");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%s %[^\n]", name, rest) == 2 && fits(name, gpu, key)) strcpy(found, rest);
    fclose(file);
    while (!strcmp(found, "hang")) pause();
    if (!strcmp(found, "crash")) raise(SIGSEGV);
    if (!strncmp(found, "error ", 6)) return atoi(found + 6);
    strcpy(value, found);
    return 0;
}

/* The number at that place among those of the value. */
static int wide(int gpu, const char *key, int place, unsigned long long *number) {
    char value[LONGEST], *rest = value;
    int error = text(gpu, key, value);
    for (; !error && place >= 0; place--) *number = strtoull(rest, &rest, 0);
    return error;
}

static int narrow(int gpu, const char *key, int place, unsigned *number) {
    unsigned long long found = 0;
    int error = wide(gpu, key, place, &found);
    *number = found;
    return error;
}

static int status_of(int gpu, const char *key) {
    char value[LONGEST];
    int error = text(gpu, key, value);
    return error == NOT_SUPPORTED ? 0 : error;
}

static int bus_of(int gpu) { return 0x1a + 0x10 * gpu; }
