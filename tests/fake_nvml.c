/* Just enough of libnvidia-ml for the real pynvml to talk to. Tests write to `gpus` directly.
 * They live in the file $FAKE_NVML_STATE, so that every process sees the same, as with a driver. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };

typedef struct { unsigned long long energy_mj, throttle, power_mw, limit_mw, error, has_counter; } Gpu;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned long long total, free, used; } Memory;

Gpu *gpus;
unsigned gpu_count = 2, init_error = OK, users = 0, set_error = OK, set_is_ignored = 0;

__attribute__((constructor)) static void map_state(void) {
    gpus = mmap(NULL, 2 * sizeof(Gpu), PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("FAKE_NVML_STATE"), O_RDWR), 0);
}

#define ANSWER(gpu, out, value) (!users ? UNINITIALIZED : (gpu)->error ? (int)(gpu)->error : (*(out) = (value), OK))

int nvmlInitWithFlags(unsigned flags) { return init_error ? init_error : (users++, OK); }
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int error) { return "an error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpu_count, users ? OK : UNINITIALIZED; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    return index < gpu_count ? ANSWER(&gpus[index], gpu, &gpus[index]) : INVALID_ARGUMENT;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned room) {
    return snprintf(uuid, room, "GPU-fake-%d", (int)(gpu - gpus)), OK;
}
int nvmlDeviceGetTotalEnergyConsumption(Gpu *gpu, unsigned long long *mj) {
    return gpu->has_counter ? ANSWER(gpu, mj, gpu->energy_mj) : NOT_SUPPORTED;
}
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *mw) { return ANSWER(gpu, mw, gpu->power_mw); }
int nvmlDeviceGetEnforcedPowerLimit(Gpu *gpu, unsigned *mw) { return ANSWER(gpu, mw, gpu->limit_mw); }
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *out) { return ANSWER(gpu, out, ((Utilization){35, 9})); }
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *out) { return ANSWER(gpu, out, ((Memory){80ULL << 30, 50ULL << 30, 30ULL << 30})); }
int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *celsius) { return ANSWER(gpu, celsius, 61); }
int nvmlDeviceGetClockInfo(Gpu *gpu, unsigned clock, unsigned *mhz) { return ANSWER(gpu, mhz, clock == 1 ? 1980 : clock == 2 ? 2619 : 0); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, unsigned long long *bits) { return ANSWER(gpu, bits, gpu->throttle); }

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **gpu) {
    return strncmp(uuid, "GPU-fake-", 9) ? NOT_FOUND : nvmlDeviceGetHandleByIndex_v2(atoi(uuid + 9), gpu);
}
int nvmlDeviceGetPowerManagementLimit(Gpu *gpu, unsigned *mw) { return ANSWER(gpu, mw, gpu->limit_mw); }
int nvmlDeviceGetPowerManagementLimitConstraints(Gpu *gpu, unsigned *least, unsigned *most) {
    return *least = 100000, ANSWER(gpu, most, 400000);
}
int nvmlDeviceSetPowerManagementLimit(Gpu *gpu, unsigned mw) {
    if (set_error) return set_error;
    if (mw < 100000 || mw > 400000) return INVALID_ARGUMENT;
    return ANSWER(gpu, &gpu->limit_mw, set_is_ignored ? gpu->limit_mw : mw);
}
