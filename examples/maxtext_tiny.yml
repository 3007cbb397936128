# A tiny Qwen3-MoE that MaxText trains on CPUs, on made-up data, without contacting any service.
base_config: base.yml

run_name: tiny
hardware: cpu
skip_jax_distributed_system: true
dataset_type: synthetic
jax_cache_dir: ""
log_config: false
enable_checkpointing: false
enable_tensorboard: false
enable_goodput_recording: false
monitor_goodput: false
enable_gcp_goodput_metrics: false
enable_gcp_step_deviation_metrics: false

decoder_block: qwen3_moe
base_num_decoder_layers: 2
vocab_size: 256
base_emb_dim: 64
attention: dot_product
base_num_query_heads: 4
base_num_kv_heads: 2
head_dim: 16
num_experts: 8
num_experts_per_tok: 2
base_mlp_dim: 32
base_moe_mlp_dim: 32
enable_dropout: false
dtype: float32

steps: 5
per_device_batch_size: 1
max_target_length: 32
learning_rate: 0.003
learning_rate_schedule_steps: 1000
warmup_steps_fraction: 0

ici_expert_parallelism: -1  # The expert axis gets the devices that the others leave.
ici_fsdp_parallelism: 1
sharding_tolerance: 1  # So small a model has a large share of replicated parameters.
