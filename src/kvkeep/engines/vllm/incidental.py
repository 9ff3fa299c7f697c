"""vLLM's settings that stay out of the key, by the class that has them. All others are in it."""

from kvkeep.identity.engine_settings import Incidental

INCIDENTAL = Incidental(
    VllmConfig="""
        # Where results and figures go, and how tokens are chosen
        instance_id kv_transfer_config ec_transfer_config ec_manager_config *_events_config
        aux_output_config observability_config logging_config profiler_config watchdog_config
        structured_outputs_config reasoning_config watermark_config
        # Where weights lie and travel, and how the same arithmetic is compiled
        offload_config weight_transfer_config compilation_config optimization_level performance_mode
        # In the key through the files, the device's type, and the requests that have an adapter
        quant_config device_config lora_config
    """,
    ModelConfig="""
        # In the key as the model's name, its files and `hf_config`
        model model_weights revision config_format hf_config_path hf_overrides hf_text_config
        trust_remote_code allow_deprecated_quantization hf_token served_model_name
        # Before the tokens and after the logits
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init renderer_num_workers
        allowed_local_media_path allowed_media_domains enable_prompt_embeds io_processor_plugin
        seed generation_config override_generation_config logits_processors masked_token_ids
        max_logprobs logprobs_mode return_sampling_mask use_fp64_gumbel pooler_config
        # Memory and speed. The length counts where RoPE depends on it.
        max_model_len spec_target_max_model_len enforce_eager disable_cascade_attn
        enable_sleep_mode sleep_* enable_nccl_comm_suspend enable_cumem_allocator
        checkpoint_prepare_on_startup
    """,
    MultiModalConfig="""
        limit_per_prompt skip_mm_profiling mm_hasher_algorithm mm_encoder_fp8_scale_save_*
        mm_processor_cache_* mm_shm_cache_* mm_tensor_ipc mm_ipc_gpu_memory_gb
    """,
    CacheConfig="""
        # In the key through the layout
        block_size user_specified_block_size _block_size_resolved mamba_block_size
        # How much is kept, and how vLLM finds it
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks* num_cpu_blocks
        kv_cache_size_tokens kv_cache_max_concurrency kv_offloading_* *extensible_kv_cache*
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval
        prefix_match_unit hash_block_size cache_hit_alignment_tokens
    """,
    ParallelConfig="""
        # Which process runs where
        rank node_rank nnodes *data_parallel_* _api_process_* distributed_executor_backend
        ray_* placement_group *numa_bind* assigned_physical_gpu_ids max_parallel_loading_workers
        dp_sync_interval disable_nccl_for_dp_synchronization *fault_tolerance*
        elastic_ep_max_dp_size
    """,
    SchedulerConfig="""
        # Which tokens share a step
        max_* encoder_cache_size enable_chunked_prefill long_prefill_token_threshold* policy
        watermark scheduler_cls scheduler_reserve_full_isl async_scheduling* stream_interval
        prefill_schedule_interval *prefill_hold* cache_aware_admission_* pp_microbatch_min_tokens
        # In the key through the layout
        disable_hybrid_kv_cache_manager
    """,
    EPLBConfig="log_*",
    KernelConfig="*_autotune *_warmup ir_op_priority",
    LoadConfig="""
        download_dir safetensors_* use_tqdm_on_load device pt_load_map_location
        release_weight_page_cache shuffle_safetensors_files
    """,
    SpeculativeConfig="""
        # In the key as the draft's files, or as the target's own settings
        model revision target_model_config target_parallel_config
        enforce_eager max_model_len
    """,
    LoRAConfig="max_loras max_cpu_loras max_lora_rank default_mm_loras specialize_active_lora",
    variables="""
        # Folders, logs and reports
        *_ROOT *_DIR *_CACHE_PATH RPC_BASE_PATH *_SO_PATH MODEL_REDIRECT_PATH USE_MODELSCOPE
        ASSETS_CACHE* TUNED_CONFIG_FOLDER NCCL_INCLUDE_PATH *CUDA_COMPATIBILITY* RUST_FRONTEND_PATH
        LOG_* LOGGING_* CONFIGURE_LOGGING DISABLE_LOG_LOGO DEBUG_* *_PROFILING TRACE_FUNCTION
        *USAGE_* DO_NOT_TRACK GC_DEBUG PATTERN_MATCH_DEBUG RINGBUFFER_WARNING_INTERVAL
        PROCESS_NAME_PREFIX COMPUTE_NANS_IN_LOGITS RAISE_ON_LOGIT_NANS
        # The server in front of the engine
        SERVER_DEV_MODE ALLOW_RUNTIME_LORA_UPDATING ALLOW_INSECURE_SERIALIZATION LORA_RESOLVER_*
        HTTP_* MEDIA_* MAX_MEDIA_* ENABLE_RESPONSES_API_STORE KV_EVENTS_* ALLOW_LONG_MAX_MODEL_LEN
        KEEP_ALIVE_ON_ENGINE_DEATH SKIP_MODEL_NAME_VALIDATION DISABLE_REQUEST_ID_RANDOMIZATION
        USE_RUST_FRONTEND ENABLE_COHERE_API V1_OUTPUT_PROC_CHUNK_SIZE MSGPACK_* MQ_MAX_CHUNK_*
        MAX_N_SEQUENCES MAX_COMPLETION_PROMPTS MAX_STOP_STRINGS MAX_*BAD_WORDS* MAX_*_DECODE_BYTES
        MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_PREPROCESS_WORKERS
        # Before the tokens and after the logits
        USE_FASTOKENS GPT_OSS_SYSTEM_TOOL_MCP_LABELS GPT_OSS_HARMONY_* SYSTEM_START_DATE
        TOOL_JSON_* ENFORCE_STRICT_TOOL_CALLING USE_FLASHINFER_SAMPLER XGRAMMAR_* *_OUTLINES_CACHE
        # Which process runs where, and with how much
        DP_* RAY_* DIST_IDENT WORKER_MULTIPROC_METHOD ENABLE_V1_MULTIPROCESSING MOONCAKE_*
        OBJECT_STORAGE_SHM_BUFFER_NAME CPU_KVCACHE_SPACE CPU_OMP_THREADS_BIND
        CPU_NUM_OF_RESERVED_CPU GPU_NIC_PCIE_MAPPING NIC_SELECTION_VARS ELASTIC_EP_*
        USE_RAY_* SKIP_P2P_CHECK FASTSAFETENSORS_QUEUE_SIZE FLASHINFER_WORKSPACE_BUFFER_SIZE
        DEEPEP_BUFFER_SIZE_MB WEIGHT_OFFLOADING_* WSL2_ENABLE_PIN_MEMORY
        ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE
        # Compilation
        *_COMPILE *COMPILE_CACHE* *CUDAGRAPH* FORCE_AOT_LOAD USE_MEGA_AOT_ARTIFACT *_WARMUP*
    """,
)
