/* Stands in for nvcuda.dll, and prints what it is given. Every handle needs all 64 bits. */
#include <stdio.h>
#include <string.h>
#define API __declspec(dllexport) int
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)
typedef unsigned long long u64;

API cuDeviceGet(int *device, int index) { *device = 40 + index; return 0; }
API cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 97 ? 101376 : 0; return 0; }
API cuDevicePrimaryCtxRetain(u64 *context, int device) { *context = 0xC000000000ULL + device; return 0; }
API cuCtxPushCurrent_v2(u64 context) { return SAY("push %I64x\n", context); }
API cuCtxPopCurrent_v2(u64 *context) { return SAY("pop\n"); }
API cuGetErrorString(int status, const char **text) { *text = "out of memory"; return 0; }
API cuFuncSetCacheConfig(u64 function, int choice) { return 0; }
API cuFuncSetAttribute(u64 function, int which, int value) { return SAY("set %I64x %d %d\n", function, which, value); }

API cuModuleLoadData(u64 *module, const char *image) {
  *module = 0xA000000001ULL;
  return SAY("load %s %s\n", image + 1, image + 5);
}

API cuModuleGetFunction(u64 *function, u64 module, const char *name) {
  *function = 0xF000000002ULL;
  return SAY("find %I64x %s\n", module, name);
}

/* The kernel takes two pointers, an int32, a float, an int64, and Triton's two scratch pointers. */
API cuLaunchKernel(u64 function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned high,
                   unsigned deep, unsigned shared, u64 stream, void **given, u64 extra) {
  SAY("launch %I64x %u,%u,%u %u,%u,%u %u %I64x %I64x:", function, x, y, z, threads, high, deep, shared, stream, extra);
  SAY(" %I64x %I64x %d %g", *(u64 *)given[0], *(u64 *)given[1], *(int *)given[2], *(float *)given[3]);
  SAY(" %I64x %I64x %I64x\n", *(u64 *)given[4], *(u64 *)given[5], *(u64 *)given[6]);
  return *(int *)given[2] == 2 ? 2 : 0;
}
