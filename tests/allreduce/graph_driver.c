// Stands in for libcuda's captures and user objects. Stream n captures graph n; stream 0 does not.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  void* data;
  void (*destroy)(void*);
} UserObject;

enum { kGraphs = 16, kInvalidValue = 1 };
static UserObject* owned[kGraphs];

static int capture_info(uintptr_t stream, int* status, uint64_t* id, uintptr_t* graph) {
  *status = stream != 0, *id = 1000 + stream, *graph = stream;
  return stream < kGraphs ? 0 : kInvalidValue;
}

static int create(UserObject** object, void* data, void (*destroy)(void*), int count, int flags) {
  *object = malloc(sizeof(UserObject));
  **object = (UserObject){data, destroy};
  return count == 1 && flags == 1 ? 0 : kInvalidValue;
}

static int retain(uintptr_t graph, UserObject* object, int count, int flags) {
  if (owned[graph] || count != 1 || flags != 1) return kInvalidValue;
  owned[graph] = object;
  return 0;
}

void destroy_graph(int graph) { owned[graph]->destroy(owned[graph]->data); }

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, void* found) {
  *function = NULL;
  if (!strcmp(name, "cuGetProcAddress")) *function = cuGetProcAddress_v2;
  if (!strcmp(name, "cuStreamGetCaptureInfo")) *function = capture_info;
  if (!strcmp(name, "cuUserObjectCreate")) *function = create;
  if (!strcmp(name, "cuGraphRetainUserObject")) *function = retain;
  return 0;
}
