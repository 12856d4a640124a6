// Stand-ins for the driver, NVRTC and NCCL: as much of each as is asked before a model loads.
// Macros: DRIVER, CAPABILITY, IS_STUB, IS_EMPTY and IS_INTEGRATED for the driver; VERSION and NEWEST_CARD for NVRTC.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef DRIVER
int cuInit(unsigned flags) { return IS_STUB ? 34 : 0; }
int cuDriverGetVersion(int *version) { return *version = DRIVER, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int room, int device) { return strcpy(name, "Stand-in"), 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuCtxGetDevice(int *device) { return *device = 0, 0; }
int cuStreamCreate(void **stream, unsigned flags) { return 0; }

// The driver says that almost nothing is free, unless the card is empty.
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *total = (size_t)1 << 36;
  *free = IS_EMPTY ? *total : 4096;
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = 100; break;
    case 18: *value = IS_INTEGRATED; break;
    case 75: *value = CAPABILITY / 10; break;
    case 76: *value = CAPABILITY % 10; break;
    case 97: *value = 99 << 10; break;
    default: *value = 0;
  }
  return 0;
}

#elif defined VERSION
int nvrtcVersion(int *major, int *minor) { return *major = VERSION / 10, *minor = VERSION % 10, 0; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = 3, 0; }
int nvrtcGetSupportedArchs(int *cards) { return cards[0] = 80, cards[1] = 89, cards[2] = NEWEST_CARD, 0; }
void nvrtcCreateProgram() {}
void nvrtcCompileProgram() {}
void nvrtcDestroyProgram() {}
void nvrtcGetProgramLogSize() {}
void nvrtcGetProgramLog() {}
void nvrtcGetCUBINSize() {}
void nvrtcGetCUBIN() {}

#else
// Fails at its first use, with the interface that the real one would have listened on.
int ncclGetVersion(int *version) { return *version = 22800, 0; }
int ncclGetUniqueId(void *id) { return 1; }
const char *ncclGetErrorString(int status) {
  static char text[64];
  const char *interface = getenv("NCCL_SOCKET_IFNAME");
  snprintf(text, sizeof text, "the interface is %s", interface ? interface : "any");
  return text;
}
void ncclCommInitRank() {}
void ncclCommGetAsyncError() {}
void ncclCommAbort() {}
void ncclAllReduce() {}
void ncclAllGather() {}
#endif
