/* A stand-in for NVIDIA's driver, given the macros GPUS, STATUS and VERSION. */
#include <stdio.h>
static const int gpus[] = {GPUS};
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int status, const char** name) {
  *name = "CUDA_ERROR_NO_DEVICE";
  return 0;
}
int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}
int cuDeviceGetCount(int* count) {
  *count = sizeof gpus / sizeof *gpus;
  return 0;
}
int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}
int cuDeviceGetName(char* name, int size, int d) {
  snprintf(name, size, "Card %d", d);
  return 0;
}
int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = 8ull << 30;
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? gpus[device] / 10 : gpus[device] % 10;
  return 0;
}
