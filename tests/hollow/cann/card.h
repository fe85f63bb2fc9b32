/* What the parts of the hollow CANN share. The signatures of the acl and Hccl functions are those of the
   headers in the torch_npu wheel, under include/third_party. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_CONTEXT = 107002, STREAM_CAPTURED = 107027, NOT_WHILE_CAPTURING = 107030, NO_MEMORY = 207001 };

long setting(const char *variable, long otherwise);
int has_fault(const char *name);
int current_device(void);
const char *aclrtGetSocName(void);

/* Writes a line to the kernel log. */
void note(const char *event);
/* Logs a kernel and queues its time, or adds it to the graph that is being captured. */
int launch(const char *kernel);
/* Returns when the queue is empty. */
int synchronize(void);
int is_capturing(void);
