"""SGLang's settings that stay out of the key, by the group that has them. All others are in it."""

from kvkeep.identity.engine_settings import Incidental

INCIDENTAL = Incidental(
    model="""
        # In the key as the content of the files
        model_path revision quantization_param_path
        download_dir load_format model_loader_extra_config model_checksum trust_remote_code
        *startup_weight_load* weight_loader_* weight_cache_* remote_instance_*
        modelopt_checkpoint_save_path modelopt_export_path delete_ckpt_after_loading
    """,
    serving="""
        # In the key as the model's name, and read afresh
        served_model_name weight_version
        # Before the tokens and after the logits
        *tokenizer* *_template *_template_* *_parser tool_server *_thinking* constrained_json_*
        sampling_defaults preferred_sampling_params allow_auto_truncate asr_*
        # The server
        *grpc* *http* *ssl* fastapi_root_path sidecar* *warmup* *stream* batch_notify_size
        file_storage_path enable_cache_report enable_response_store return_*_ids
    """,
    observability="""
        # All but forward_hooks and debug_tensor_dump_input_file, which change what layers compute
        log_* *_log_* *logging stat_loggers *metric* *bucket* *trace* otlp_* show_time_cost
        crash_dump_folder gc_warning_threshold_secs kv_events_config load_snapshot_publish_interval
        kv_canary* debug_tensor_dump_output_folder debug_tensor_dump_layers msprobe_dump_config
    """,
    schedule="""
        # Which tokens share a step
        schedule_* scheduler_recv_interval *priority* retraction_policy *prefill_delayer*
        max_*_requests max_prefill_tokens prefill_max_requests prefill_decode_interval*
        chunked_prefill_size enable_dynamic_chunking enable_mixed_chunk disable_overlap_schedule
        num_continuous_decode_steps min_free_slots_delay
        # How much is kept. The page size is in the key through the layout.
        mem_fraction_static max_total_tokens max_mamba_cache_size mamba_full_memory_ratio
        *swa_full_tokens_ratio* page_size
    """,
    memory="*radix_eviction_policy* enable_hierarchical_cache hicache_*",
    parallel="""
        # The shard is in the key as SGLang tells it to a back end.
        nnodes node_rank dp_size num_dp_ranks *_world_size ep_join_rank_offset load_balance_method
        pp_max_micro_batch_size pp_async_batch_depth enable_p2p_check
    """,
    device="""
        gpu_id base_gpu_id gpu_id_step numa_node use_ray random_seed sleep_on_idle gc_threshold
        custom_sigquit_handler
    """,
    disagg="disaggregation_* decoupled_spec_rank num_reserved_decode_tokens",
    exec="""
        # Graphs and memory
        *cuda_graph* enable_cudagraph_gc *torch_compile* enable_memory_saver *_cpu_backup
        cpu_offload_gb offload_* mooncake_ib_device ple_offload_dir kt_cpuinfer kt_threadpool_count
        # Reports and warm-up
        *nvtx* expert_distribution_recorder_* expert_balancedness_report_mode pre_warm_nccl
        *flashinfer_autotune*
        # After the logits
        sampling_* grammar_backend disable_outlines_disk_cache *watermark*
        enable_custom_logit_processor enable_fp32_lm_head enable_return_* return_*
    """,
    mm="""
        *_worker_num allowed_media_domains limit_mm_data_per_request mm_preprocess_cache_size_mb
        mm_feature_transport
    """,
    spec="""
        # In the key as the content of the files
        speculative_draft_model_path speculative_draft_model_revision uno_lora_path
        speculative_draft_load_format
        speculative_accept_threshold_* speculative_ngram_* spec_trace_dir
    """,
    lora="""
        # In the key as the content of the files, and through SGLang's page keys
        lora_paths
        max_loaded_loras max_loras_per_batch lora_eviction_policy lora_drain_wait_threshold
        enable_lora_overlap_loading
    """,
    variables="""
        # Folders, logs and reports
        *_DIR *_SO_PATH USE_MODELSCOPE LOG_* LOGGING_* TRACE_* PROFILE_* OTLP_* *_METRICS_*
        JIT_LOG_* *NVTX* *COREDUMP* PYSPY_* RECORD_STEP_TIME DETECT_SLOW_RANK
        SKIP_SGL_KERNEL_VERSION_CHECK *MEMORY_INBALANCE_CHECK *STRICT_MEM_CHECK*
        # The server, and which tokens share a step
        ENABLE_REQUEST_* GRPC_* FORCE_SHUTDOWN FORCE_STREAM_INTERVAL KILLPG_* EMPTY_CACHE_INTERVAL
        ALLOW_OVERWRITE_LONGER_CONTEXT_LEN *NEW_TOKEN_RATIO* *MAX_NEW_TOKENS_* RETRACT_DECODE_STEPS
        SCHEDULER_* PREFILL_DELAYER_*
        # Before the tokens and after the logits
        GRAMMAR_* TOOL_STRICT_LEVEL FORWARD_UNKNOWN_TOOLS EXA_* DEFAULT_THINKING MAX_THINK_TOKENS
        *LOGPROB*
        # Graphs and compilation. SGLang sets some of these from flags that are listed above.
        ENABLE_TORCH_COMPILE *CUDA_GRAPH* DISABLE_OUTLINES_DISK_CACHE USE_CUDA_IPC_TRANSPORT
        JIT_DEEPGEMM_* JIT_CACHE_*
        # Which process runs where, and with how much
        RUN_ID DP_RANK IS_FIRST_RANK_ON_NODE RAY_* DISTRIBUTED_INIT_METHOD_OVERRIDE ZMQ_*
        CPU_OMP_THREADS_BIND SET_CPU_AFFINITY *NUMA_BIND* *_CACHE_MB *_SIZE_MB *_WORKSPACE_SIZE
        # How KV travels
        HICACHE_* DISAGG* MOONCAKE_*
    """,
)
