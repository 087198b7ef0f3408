// A graph is a list of nodes, after one that does nothing. An instantiated graph is the same list.
#include "null_gpu.h"

struct node {
  struct node *next, *last, *child;
  struct work *work;
  const void *from;  // Of a copy, like the next two.
  void *to;
  size_t size;
};

// Keeps only the addresses that are in use.
static void set_work(struct node *node, const struct work *work) {
  size_t size = offsetof(struct work, addresses) + work->count * sizeof *work->addresses;
  node->work = memcpy(realloc(node->work, size), work, size);
}

// Without a graph, makes one.
struct node *add_node(struct node *graph, const struct work *work) {
  struct node *node = calloc(1, sizeof *node);
  if (work) set_work(node, work);
  if (graph) graph->last = (graph->last ?: graph)->next = node;
  return node;
}

int do_cuGraphCreate(struct node **out) { *out = add_node(0, 0); return 0; }
int do_cuGraphAddEmptyNode(struct node **out, struct node *graph) { *out = add_node(graph, 0); return 0; }
int do_cuGraphInstantiateWithFlags(void **out, void *graph) { *out = graph; return 0; }
int do_cuGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
SAME(cuGraphGetRootNodes, cuGraphGetNodes)

int do_cuGraphExecKernelNodeSetParams_v2(void *graph, struct node *node, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  struct work work;
  describe_kernel(&work, kernel->func, kernel->kernelParams);
  set_work(node, &work);
  return 0;
}
int do_cuGraphExecMemcpyNodeSetParams(void *graph, struct node *node, const CUDA_MEMCPY3D *copy) {
  node->to = (void *)copy->dstDevice;
  node->from = (void *)copy->srcDevice;
  node->size = copy->WidthInBytes;
  set_work(node, &(struct work){"copy", .count = 2, .addresses = {node->to, node->from}});
  return 0;
}
int do_cuGraphExecMemsetNodeSetParams(void *graph, struct node *node, const CUDA_MEMSET_NODE_PARAMS *fill) {
  set_work(node, &(struct work){"fill", .count = 1, .addresses = {(void *)fill->dst}});
  return 0;
}
int do_cuGraphExecChildGraphNodeSetParams(void *graph, struct node *node, struct node *child) {
  node->child = child;
  return 0;
}

// `name` adds a node, and gives it to `setter` with its last argument.
#define ADDS(name, setter) \
  int do_##name(struct node **out, struct node *graph, void *after, size_t count, void *parameters) { \
    return do_##setter(graph, *out = add_node(graph, 0), parameters); \
  }
ADDS(cuGraphAddKernelNode_v2, cuGraphExecKernelNodeSetParams_v2)
ADDS(cuGraphAddMemcpyNode, cuGraphExecMemcpyNodeSetParams)
ADDS(cuGraphAddMemsetNode, cuGraphExecMemsetNodeSetParams)
ADDS(cuGraphAddChildGraphNode, cuGraphExecChildGraphNodeSetParams)

int do_cuGraphAddNode(struct node **out, struct node *graph, void *after, size_t count, CUgraphNodeParams *any) {
  *out = add_node(graph, 0);
  if (any->type == CU_GRAPH_NODE_TYPE_GRAPH) (*out)->child = (void *)any->graph.graph;
  if (any->type == CU_GRAPH_NODE_TYPE_KERNEL) do_cuGraphExecKernelNodeSetParams_v2(graph, *out, (void *)&any->kernel);
  return 0;
}
int do_cuGraphAddNode_v2(struct node **out, struct node *graph, void *after, void *edges, size_t count, void *any) {
  return do_cuGraphAddNode(out, graph, after, count, any);
}

// Calling the entry point `graphKernel` counts a kernel that a graph runs.
int graphKernel(void);
int do_graphKernel(void) { return 0; }

int do_cuGraphLaunch(struct node *graph, struct stream *stream) {
  for (struct node *node = graph->next; node; node = node->next) {
    if (node->child) do_cuGraphLaunch(node->child, stream);
    if (node->size) copy_bytes(node->to, node->from, node->size);
    if (node->work) trace_work(stream, node->work);
    if (node->work && node->work->is_kernel) graphKernel();
  }
  return 0;
}
