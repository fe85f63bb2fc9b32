/* The cards, their versions and their memory, which is the host's. */
#include "card.h"
#include <malloc.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { CARDS = 2, DEVICE_TO_HOST = 2 };
static int device = -1, opened[CARDS];
static atomic_size_t used_bytes;

long setting(const char *variable, long otherwise) {
    const char *value = getenv(variable);
    return value ? atol(value) : otherwise;
}

int has_fault(const char *name) { return getenv("HOLLOW_FAULT") && !strcmp(getenv("HOLLOW_FAULT"), name); }

int current_device(void) { return device; }

/* The real one starts Python too, for its operator compiler. */
int PyGILState_Ensure(void), PyRun_SimpleStringFlags(const char *, void *);
void PyGILState_Release(int);
int aclInit(const char *config) {
    int lock = PyGILState_Ensure();
    int failed = PyRun_SimpleStringFlags("__import__('hollow_card.values')", NULL);
    PyGILState_Release(lock);
    return failed;
}

int aclrtGetDeviceCount(uint32_t *count) {
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    *count = !visible || strchr(visible, ',') ? CARDS : *visible && atoi(visible) < CARDS;
    return 0;
}

int aclrtSetDevice(int index) {
    if (index < 0 || index >= CARDS) return 107001;
    device = index;
    if (!opened[index]++) note("open");
    return 0;
}

/* A context is its device's index plus one. */
int aclrtGetDevice(int *index) { return device < 0 ? NO_CONTEXT : (*index = device, 0); }
int aclrtGetCurrentContext(intptr_t *context) { return device < 0 ? NO_CONTEXT : (*context = device + 1, 0); }
int aclrtSetCurrentContext(intptr_t context) { return device = context - 1, 0; }
int aclrtGetPrimaryCtxState(int index, uint32_t *flags, int *active) { return *active = !!opened[index], 0; }
int aclrtGetLogicDevIdByUserDevId(int user, int *logical) { return *logical = user, 0; }

const char *aclrtGetSocName(void) { return getenv("HOLLOW_SOC") ?: "Ascend910B4"; }
const char *aclGetRecentErrMsg(void) { return ""; }
int aclsysGetVersionStr(char *package, char *version) { return strcpy(version, CANN_VERSION), 0; }
int aclsysGetCANNVersion(int package, char *version) { return strcpy(version, CANN_VERSION), 0; }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value, size_t size) { return strcpy(value, "disable"), 0; }

/* The driver tells nothing, so the profiler uses the host's clock. */
int halGetAPIVersion(void) { return 1; }
int halGetDeviceInfo(void) { return 1; }

static size_t total_bytes(void) { return (size_t)setting("HOLLOW_MEMORY_MB", 32768) << 20; }

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total) {
    *total = total_bytes();
    *free_bytes = *total > used_bytes ? *total - used_bytes : 0;
    return 0;
}

int aclrtMalloc(void **memory, size_t size) {
    if (used_bytes + size > total_bytes() || posix_memalign(memory, 512, size)) return NO_MEMORY;
    used_bytes += malloc_usable_size(*memory);
    return 0;
}

int aclrtFree(void *memory) { return used_bytes -= malloc_usable_size(memory), free(memory), 0; }
int aclrtMallocAlign32(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHost(void **memory, size_t size) { return posix_memalign(memory, 512, size); }
int aclrtMallocHostWithCfg(void **memory, size_t size) { return aclrtMallocHost(memory, size); }
int aclrtFreeHost(void *memory) { return free(memory), 0; }

/* Expandable segments. The addresses are usable as soon as they are reserved; a handle only counts. */
int aclrtReserveMemAddress(void **memory, size_t size) {
    *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *memory == MAP_FAILED ? NO_MEMORY : 0;
}
int aclrtMallocPhysical(void **handle, size_t size) { return aclrtMalloc(handle, size); }
int aclrtFreePhysical(void *handle) { return aclrtFree(handle); }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) {
    if (is_capturing()) return NOT_WHILE_CAPTURING;
    if (kind == DEVICE_TO_HOST) note("read");
    return memmove(to, from, size), 0;
}

/* In a capture nothing runs. The graph repeats the copy as the operator that asked for it. */
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind) {
    return is_capturing() ? 0 : aclrtMemcpy(to, room, from, size, kind);
}
int aclrtMemcpyAsyncWithCondition(void *to, size_t room, const void *from, size_t size, int kind) {
    return aclrtMemcpyAsync(to, room, from, size, kind);
}
int aclrtMemset(void *to, size_t room, int value, size_t size) { return memset(to, value, size), 0; }

/* Only the product of two matrices needs a workspace. */
int aclnnMatmulGetWorkspaceSize(void *left, void *right, void *out, int8_t math, uint64_t *size) {
    return *size = (uint64_t)setting("HOLLOW_WORKSPACE_MB", 0) << 20, 0;
}

/* Refused, so that torch_npu works out the size of a FRACTAL_NZ tensor by itself. */
int aclnnNpuFormatCastCalculateSizeAndFormat(void) { return 1; }
