/* A libcuda.so.1 that lists the scenario's GPUs. It can't run anything, so a real CUDA runtime finds none in it. */
#include "scenario.h"

enum { NO_DEVICE = 100, CAPABILITY_MAJOR = 75 };

static int visible[64], count;

/* With "cuda_order reversed", CUDA numbers the GPUs from NVML's last. */
int cuInit(unsigned flags) {
    char order[LONGEST] = "", *rest = getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES"), *end;
    unsigned all;
    narrow(MACHINE, "count", 0, &all);
    text(MACHINE, "cuda_order", order);
    for (count = 0; count < all; count++) {
        long ordinal = rest ? strtol(rest, &end, 10) : count;
        if ((rest && end == rest) || ordinal < 0 || ordinal >= all) break;
        visible[count] = strcmp(order, "reversed") ? ordinal : all - 1 - ordinal;
        if (rest) rest = strchr(end, ',') ? strchr(end, ',') + 1 : "";
    }
    return status_of(MACHINE, "cuda_init") ?: count ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(unsigned *version) { return narrow(MACHINE, "cuda", 0, version); }
int cuDeviceGetCount(int *number) { return *number = count, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = visible[ordinal], 0; }
int cuDeviceGetName(char *name, int size, int device) { return text(device, "name", name); }
int cuDeviceGetUuid(char *uuid, int device) { return uuid[0] = device, memcpy(uuid + 1, "\xab\xcd\xef", 3), 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { return sprintf(id, "0000:%02X:00.0", bus_of(device)), 0; }

int cuDeviceGetAttribute(unsigned *value, int attribute, int device) {
    return narrow(device, "capability", attribute - CAPABILITY_MAJOR, value);
}
