# Machines to plan for, from their makers' published figures. A file with one such entry's keys at its top
# level can be given to `mgpu plan --instance`.
#
# memory is per GPU, and host_memory the whole machine's; tflops are float32, float16 and bfloat16 (null where
# there is no support); memory_gbps and link_gbps are GB/s, the link one way.
p2.8xlarge: {gpus: 8, gpu: K80, capability: 3.7, memory: 12GiB, usable: 11330676327, host_memory: 488GiB, tflops: [2.8, null, null], memory_gbps: 240, link_gbps: 16,
  note: "CUDA 12 dropped the K80, so current TensorFlow cannot drive this machine. It is here for planning only."}
p3.8xlarge: {gpus: 4, gpu: V100, capability: 7.0, memory: 16GiB, host_memory: 244GiB, tflops: [15.7, 125, null], memory_gbps: 900, link_gbps: 100}
p3.16xlarge: {gpus: 8, gpu: V100, capability: 7.0, memory: 16GiB, host_memory: 488GiB, tflops: [15.7, 125, null], memory_gbps: 900, link_gbps: 150}
g4dn.12xlarge: {gpus: 4, gpu: T4, capability: 7.5, memory: 16GiB, usable: 14684815360, host_memory: 192GiB, tflops: [8.1, 65, null], memory_gbps: 300, link_gbps: 16}
g5.12xlarge: {gpus: 4, gpu: A10G, capability: 8.6, memory: 22.4GiB, host_memory: 192GiB, tflops: [23, 69, 69], memory_gbps: 600, link_gbps: 31}
g5.48xlarge: {gpus: 8, gpu: A10G, capability: 8.6, memory: 22.4GiB, host_memory: 768GiB, tflops: [23, 69, 69], memory_gbps: 600, link_gbps: 31}
g6.12xlarge: {gpus: 4, gpu: L4, capability: 8.9, memory: 22.4GiB, host_memory: 192GiB, tflops: [30, 121, 121], memory_gbps: 300, link_gbps: 31}
g6.48xlarge: {gpus: 8, gpu: L4, capability: 8.9, memory: 22.4GiB, host_memory: 768GiB, tflops: [30, 121, 121], memory_gbps: 300, link_gbps: 31}
p4d.24xlarge: {gpus: 8, gpu: A100, capability: 8.0, memory: 40GiB, host_memory: 1152GiB, tflops: [19.5, 312, 312], memory_gbps: 1555, link_gbps: 300}
p5.48xlarge: {gpus: 8, gpu: H100, capability: 9.0, memory: 80GiB, host_memory: 2048GiB, tflops: [67, 989, 989], memory_gbps: 3350, link_gbps: 450}
