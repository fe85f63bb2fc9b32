/* Collectives between the ranks of one machine, through shared memory. */
#include "card.h"
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { NOT_SUPPORTED = 5, UNAVAILABLE = 7, MOST_RANKS = 2, MOST_BYTES = 1 << 28 };
enum { SUM, PRODUCT, MAX, MIN };
enum { INT8, INT16, INT32, FP16, FP32, INT64, UINT64, UINT8, UINT16, UINT32, FP64, BF16 };
static const size_t SIZES[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};

typedef struct {
    atomic_long arrivals;
    _Alignas(8) char sent[MOST_RANKS][MOST_BYTES];
} Shared;

typedef struct {
    Shared *shared;
    long rank, ranks, meetings;
} Communicator;

static void meet(Communicator *group) {
    group->shared->arrivals++;
    for (group->meetings++; group->shared->arrivals < group->meetings * group->ranks;) usleep(200);
}

/* Without a range of ports, a process takes its card's fixed one and keeps it: hicann/hccl 09300b70,
   docs/zh/user_guide/hccl_env/HCCL_NPU_SOCKET_PORT_RANGE.md and HCCL_HOST_SOCKET_PORT_RANGE.md.
   A name in the abstract namespace stands for the port, so that two hollow machines do not meet. */
static int take_port(const char *place, int has_range) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "hollow-%ld-%s-%d", setting("HOLLOW_MACHINE", 0), place, current_device());
    if (has_range || !bind(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), (void *)&address, sizeof address)) return 1;
    fprintf(stderr, "EJ0003: Failed to bind the IP port of the %s. It is bound already.\n", place);
    return 0;
}

static int take_ports(void) {
    static int taken;
    const char *chip = aclrtGetSocName();
    int before_a2 = !strcmp(chip, "Ascend910A") || !strcmp(chip, "Ascend910B") || !strncmp(chip, "Ascend310", 9);
    return taken = taken || (take_port("host", !!getenv("HCCL_HOST_SOCKET_PORT_RANGE")) &&
                             take_port("npu", !before_a2 && getenv("HCCL_NPU_SOCKET_PORT_RANGE")));
}

int HcclGetRootInfo(char *name) {
    static int groups;
    return sprintf(name, "/hollow-%d-%ld-%d", getpid(), time(NULL), groups++), 0;
}

int HcclCommInitRootInfo(uint32_t ranks, const char *name, uint32_t rank, Communicator **made) {
    if (ranks > MOST_RANKS || !take_ports()) return UNAVAILABLE;
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(Shared))) return UNAVAILABLE;
    *made = malloc(sizeof **made);
    **made = (Communicator){mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank, ranks};
    close(file);
    meet(*made);
    shm_unlink(name);
    return 0;
}

int HcclCommInitRootInfoConfig(uint32_t ranks, const char *name, uint32_t rank, void *config, Communicator **made) {
    return HcclCommInitRootInfo(ranks, name, rank, made);
}

int HcclGetCommName(Communicator *group, char *name) { return strcpy(name, "hollow"), 0; }
int HcclGetCommAsyncError(Communicator *group, int *error) { return *error = 0; }
int HcclGetCommConfigCapability(void) { return 0; }
int HcclCommDestroy(void) { return 0; }
int HcclSetConfig(void) { return 0; }
int HcclGroupStart(void) { return 0; }
int HcclGroupEnd(void) { return 0; }

/* Returns once every rank's data is in `sent`. Meet again before it is overwritten. */
static void share(const char *kernel, Communicator *group, const void *data, size_t bytes) {
    if (bytes > MOST_BYTES) abort();
    launch(kernel);
    memcpy(group->shared->sent[group->rank], data, bytes);
    meet(group);
}

int HcclBroadcast(void *data, uint64_t count, int type, uint32_t root, Communicator *group) {
    share("HcclBroadcast", group, data, count * SIZES[type]);
    memcpy(data, group->shared->sent[root], count * SIZES[type]);
    return meet(group), 0;
}

int HcclAllGather(void *data, char *out, uint64_t count, int type, Communicator *group) {
    size_t bytes = count * SIZES[type];
    share("HcclAllGather", group, data, bytes);
    for (int rank = 0; rank < group->ranks; rank++) memcpy(out + rank * bytes, group->shared->sent[rank], bytes);
    return meet(group), 0;
}

#define REDUCE(T)                                                                                     \
    for (uint64_t at = 0; at < count; at++) {                                                         \
        T a = ((T *)group->shared->sent[0])[at];                                                      \
        for (int rank = 1; rank < group->ranks; rank++) {                                             \
            T b = ((T *)group->shared->sent[rank])[at];                                               \
            a = how == SUM ? a + b : how == PRODUCT ? a * b : (how == MAX) == (a > b) ? a : b;        \
        }                                                                                             \
        ((T *)out)[at] = a;                                                                           \
    }

int HcclAllReduce(void *data, void *out, uint64_t count, int type, int how, Communicator *group) {
    share("HcclAllReduce", group, data, count * SIZES[type]);
    switch (type) {
        case INT8: REDUCE(int8_t) break;
        case INT32: REDUCE(int32_t) break;
        case INT64: REDUCE(int64_t) break;
        case FP32: REDUCE(float) break;
        default: return NOT_SUPPORTED;
    }
    return meet(group), 0;
}

/* torch_npu pads what it gathers, with a direct call that hollow_card.values never sees. So this one kernel
   copies a row to the start of its output. */
typedef struct {
    char *data;
    size_t bytes;
} Row;

Row *aclCreateTensor(int64_t *shape, uint64_t axes, int type, int64_t *strides, int64_t offset, int format,
                     int64_t *stored_shape, uint64_t stored_axes, char *data) {
    static const size_t ACL_SIZES[64] = {4, 2, 1, 4, 1, [6] = 2, [9] = 8, [11] = 8, [12] = 1, [27] = 2};
    Row *row = calloc(1, sizeof *row);
    if (axes == 2 && shape[0] == 1 && strides[1] == 1 && type >= 0 && type < 64)
        *row = (Row){data + offset * ACL_SIZES[type], shape[1] * ACL_SIZES[type]};
    return row;
}

int aclDestroyTensor(Row *row) { return free(row), 0; }

int aclnnConstantPadNdGetWorkspaceSize(Row *input, void *pads, void *value, Row *output) {
    if (input->bytes && input->bytes <= output->bytes) memcpy(output->data, input->data, input->bytes);
    return 0;
}
