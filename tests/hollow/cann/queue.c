/* The one queue of a card, its log, its events, its graphs and its profiler.

   A kernel computes nothing and returns at once, but keeps the card busy for HOLLOW_KERNEL_US after those
   before it. The host feels that time only when it waits. */
#include "card.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>

typedef struct {
    void *stream;
    char **kernels;
    size_t count;
} Graph;

static int64_t busy_until_ns;
static Graph *capture;
static FILE *profile;
static char profiles_folder[4000];

/* The clock of torch_npu's own records. */
static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int64_t idle_at_ns(void) {
    int64_t now = now_ns();
    return busy_until_ns > now ? busy_until_ns : now;
}

static int wait_until(int64_t time_ns) {
    note("synchronize");
    for (int64_t left_ns; (left_ns = time_ns - now_ns()) > 0;) usleep(left_ns / 1000 + 1);
    return 0;
}

void note(const char *event) {
    static int log = -1;
    if (log < 0 && getenv("HOLLOW_LOG")) log = open(getenv("HOLLOW_LOG"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    if (log >= 0) dprintf(log, "%d npu:%d %s\n", getpid(), current_device(), event);
}

int aclprofInit(const char *folder), aclprofStart(void);

int launch(const char *kernel) {
    if (!profile && getenv("HOLLOW_UNDER_MSPROF") && !aclprofInit(getenv("HOLLOW_UNDER_MSPROF"))) aclprofStart();
    if (capture) {
        capture->kernels = realloc(capture->kernels, ++capture->count * sizeof(char *));
        capture->kernels[capture->count - 1] = strdup(kernel);
        return 0;
    }
    if (has_fault(kernel)) abort();
    note(kernel);
    int64_t launched_ns = now_ns(), start_ns = idle_at_ns();
    busy_until_ns = start_ns + 1000 * setting("HOLLOW_KERNEL_US", 20);
    if (profile) fprintf(profile, "%ld %ld %ld %s\n", launched_ns, start_ns, busy_until_ns, kernel);
    return 0;
}

/* An operator that CANN compiles when it is first used. */
int aclopCompileAndExecute(const char *operator) {
    char name[200];
    snprintf(name, sizeof name, "aclop:%s", operator);
    return launch(name);
}
int aclopCompileAndExecuteV2(const char *operator) { return aclopCompileAndExecute(operator); }

int is_capturing(void) { return capture != NULL; }
int synchronize(void) { return capture ? STREAM_CAPTURED : wait_until(busy_until_ns); }
int aclrtSynchronizeDevice(void) { return synchronize(); }
int aclrtSynchronizeDeviceWithTimeout(void) { return synchronize(); }
int aclrtSynchronizeStream(void) { return synchronize(); }
int aclrtSynchronizeStreamWithTimeout(void) { return synchronize(); }
int aclrtCreateStream(void **stream) { return *stream = malloc(1), 0; }
int aclrtCreateStreamWithConfig(void **stream) { return aclrtCreateStream(stream); }
int aclrtStreamQuery(void *stream, int *busy) { return *busy = now_ns() < busy_until_ns, 0; }

/* An event is the time at which the card reaches it. */
int aclrtCreateEventWithFlag(int64_t **event) { return *event = calloc(1, sizeof **event), 0; }
int aclrtCreateEventExWithFlag(int64_t **event) { return aclrtCreateEventWithFlag(event); }
int aclrtDestroyEvent(int64_t *event) { return free(event), 0; }
int aclrtRecordEvent(int64_t *event) { return *event = idle_at_ns(), 0; }
int aclrtQueryEventStatus(int64_t *event, int *reached) { return *reached = now_ns() >= *event, 0; }
int aclrtSynchronizeEvent(int64_t *event) { return wait_until(*event); }
int aclrtEventElapsedTime(float *ms, int64_t *start, int64_t *end) {
    return now_ns() < *end ? 507019 : (*ms = (*end - *start) / 1e6, 0);
}

/* hollow_card.values keeps each graph's arithmetic, and sets this to the function that repeats it. */
int (*hollow_replay)(Graph *);
Graph *hollow_capture(void) { return capture; }

int aclmdlRICaptureBegin(void *stream) {
    note("capture");
    capture = calloc(1, sizeof *capture);
    capture->stream = stream;
    return 0;
}

int aclmdlRICaptureGetInfo(void *stream, int *active, Graph **graph) {
    *active = capture && capture->stream == stream;
    if (graph) *graph = *active ? capture : NULL;
    return 0;
}

int aclmdlRICaptureEnd(void *stream, Graph **graph) {
    *graph = capture;
    capture = NULL;
    return has_fault("capture_end") ? 507903 : 0;
}

int aclmdlRIGetId(Graph *graph, uint32_t *id) { return *id = (uintptr_t)graph >> 4, 0; }

int aclmdlRIExecuteAsync(Graph *graph) {
    note("replay");
    for (size_t at = 0; at < graph->count; at++) launch(graph->kernels[at]);
    return hollow_replay(graph);
}

/* The profiler's raw data is the log of its span, with times. Our msprof exports it. */
int aclprofInit(const char *folder) { return snprintf(profiles_folder, sizeof profiles_folder, "%s", folder), 0; }
void *aclprofCreateConfig(void) { return profiles_folder; }

int aclprofStart(void) {
    if (has_fault("no_device_data")) return 0;
    char path[4200], *end = path;
    end += sprintf(end, "%s/PROF_000001_%ld_HOLLOW", profiles_folder, now_ns() / 100);
    mkdir(path, 0750);
    strcpy(end, "/host");
    mkdir(path, 0750);
    strcpy(end, "/host/start_info");
    FILE *start = fopen(path, "w");
    /* The parser adds the difference of these two to torch_npu's times. It takes 0 for unknown, so that is 1 ns. */
    fputs("{\"collectionTimeBegin\": \"1\", \"clockMonotonicRaw\": \"999\"}", start);
    fclose(start);
    end += sprintf(end, "/device_%d", current_device());
    mkdir(path, 0750);
    strcpy(end, "/kernels.log");
    return !(profile = fopen(path, "w"));
}

int aclprofStop(void) {
    if (profile) fclose(profile);
    return profile = NULL, 0;
}
