/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a config.json, and what is refused. tests/python/test_model.py compares with vLLM. */
#include "tests/support/support.h"

#define GIB (UINT64_C(1) << 30)

/* The fields of small models. A later field replaces an earlier one of the same name. */
#define SIZES                                                                                      \
    "'num_hidden_layers':4,'hidden_size':768,'num_attention_heads':12,'max_position_embeddings':"  \
    "512"
#define MODEL(type, more) "{'model_type':'" type "'," SIZES more "}"
#define LLAMA(more)       MODEL("llama", more)
#define MLA               ",'kv_lora_rank':512,'qk_rope_head_dim':64"
#define NEMOTRON(more)                                                                             \
    MODEL("nemotron_h", ",'num_key_value_heads':4,'mamba_num_heads':16,'mamba_head_dim':8,'ssm_"   \
                        "state_size':8" more)
#define NEST(value) "[[[[[[[[" value "]]]]]]]]"

#define READ(...) read_with((struct kvshm_model_opts){sizeof(struct kvshm_model_opts), __VA_ARGS__})

static char folder[] = "/tmp/kvshm-model-XXXXXX";
static char config_path[64];
static char modelopt_path[64];
static const struct kvshm_model *model;

/* Single quotes stand for double ones. */
static void write_json(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");

    assert_non_null(file);
    for (; *text; text++)
        fputc(*text == '\'' ? '"' : *text, file);
    assert_int_equal(fclose(file), 0);
}

static enum kvshm_status read_with(struct kvshm_model_opts opts)
{
    kvshm_model_free(model);

    enum kvshm_status status = kvshm_model_read(&opts, &model);
    assert_true(!status == !!model);
    return status;
}

TEST(a_model_that_is_not_known_for_sure_is_refused_with_the_reason)
{
    static const struct {
        const char *config;
        const char *reason;
        uint32_t n_ranks;
        const char *kv_type;
    } cases[] = {
        {MODEL("mixtral", ""),
         .reason = "model_type \"mixtral\", only deepseek_v3, deepseek_v32, gemma3"},
        {MODEL("a\\u001b[2J\\n\xff", ""), .reason = "model_type \"a?[2J??\""},
        {MODEL("llama\\u0000x", ""), .reason = "free of NUL"},
        {"{'dim':4096}", .reason = "no model_type"},
        {LLAMA(",'architectures':['LlamaForCausalLMEagle3']"),
         .reason = "architecture \"LlamaForCausalLMEagle3\""},
        {LLAMA(",'architectures':[null]"), .reason = "architecture null"},
        {LLAMA(",'is_causal':false"), .reason = "bidirectional"},
        {LLAMA(",'per_layer_config':{'1':{}}"), .reason = "a model with per_layer_config"},
        {LLAMA(",'rope_scaling':{'type':'new'}"), .reason = "rope_type \"new\""},
        {LLAMA(",'rope_scaling':{'type':'linear','factor':NaN}"), .reason = "RoPE factor is NaN"},
        {LLAMA(",'torch_dtype':'int8'"), .reason = "dtype is \"int8\""},
        {LLAMA(",'quantization_config':{'kv_cache_scheme':{'num_bits':4,'type':'float'}}"),
         .reason = "must be static FP8"},
        {"{'model_type':'llama'}", .reason = "no num_hidden_layers"},
        {LLAMA(",'max_position_embeddings':null"), .reason = "no max_position_embeddings"},
        {LLAMA(",'num_hidden_layers':'4'"),
         .reason = "num_hidden_layers is \"4\", but must be a whole number"},
        {LLAMA(",'num_hidden_layers':5000"), .reason = "5000 layers"},
        {LLAMA(",'num_attention_heads':0"), .reason = "num_attention_heads is 0"},
        {LLAMA(",'head_dim':-1"), .reason = "head_dim is -1"},
        {LLAMA(",'head_dim':4294967424"), .reason = "head_dim is 4294967424"},
        {LLAMA(",'head_dim':262144,'num_attention_heads':262144"),
         .reason = "would take 274877906944 bytes"},
        {LLAMA(",'hidden_size':100"), .reason = "hidden_size of 100"},
        {LLAMA(",'num_key_value_heads':5"), .reason = "does not divide 12 attention heads"},
        {LLAMA(",'layer_types':['full_attention']"), .reason = "1 items for 4 layers"},
        {LLAMA(",'num_hidden_layers':1,'layer_types':['conv']"),
         .reason = "layer_types is \"conv\""},
        {"{'model_type':'gemma3'}", .reason = "no text_config"},
        {"{'model_type':'gemma3','text_config':{'model_type':'gemma2'}}",
         .reason = "\"gemma2\", not gemma3_text"},
        {MODEL("gpt_oss", ",'num_hidden_layers':1,'layer_types':['full_attention']"),
         .reason = "must alternate"},
        {MODEL("deepseek_v32", MLA), .reason = "no index_topk"},
        {MODEL("deepseek_v32", MLA ",'index_topk':8,'index_head_dim':128,'num_hidden_layers':2049"),
         .reason = "over 4096 layers with KV"},
        {MODEL("deepseek_v32", MLA ",'index_topk':8,'kv_lora_rank':256"), "kv_lora_rank of 512",
         .kv_type = "fp8"},
        {NEMOTRON(""), .reason = "neither layers_block_type nor"},
        {NEMOTRON(",'hybrid_override_pattern':'M*X'"), .reason = "layer 2 is none of"},
        {NEMOTRON(",'hybrid_override_pattern':'--'"), .reason = "none with KV"},
        {NEMOTRON(",'hybrid_override_pattern':'M','mamba_ssm_cache_dtype':'fp8'"),
         .reason = "mamba_ssm_cache_dtype is \"fp8\""},
        {NEMOTRON(",'hybrid_override_pattern':'*','attention_head_dim':64"),
         .reason = "disagrees with head_dim"},
        {LLAMA(""), "num_attention_heads is 12, which 8 tensor-parallel ranks", .n_ranks = 8},
        {LLAMA(",'num_key_value_heads':4"), "num_key_value_heads is 4, which 6", .n_ranks = 6},
        {MODEL("deepseek_v3", MLA), "num_attention_heads is 12, which 8", .n_ranks = 8},
        {LLAMA(""), "KV type is \"nvfp4\"", .kv_type = "nvfp4"},
        {LLAMA(""), "sparse MLA only", .kv_type = "fp8_ds_mla"},
        {"", .reason = "line 1 is not valid JSON"},
        {"{\n'a':1,\n}", .reason = "line 3 is not valid JSON"},
        {LLAMA("") "{}", .reason = "not valid JSON"},
        {"null", .reason = "no JSON object"},
        {LLAMA(",'a':" NEST(NEST(NEST(NEST("1"))))), .reason = "too deep"},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        write_json(config_path, cases[i].config);
        if (READ(cases[i].n_ranks, folder, .kv_type = cases[i].kv_type) != KVSHM_INVALID)
            fail_msg("not refused: %s", cases[i].config);
        assert_error_has(cases[i].reason);
    }
}

TEST(a_file_that_is_missing_huge_or_binary_is_refused_by_its_path)
{
    assert_status(READ(.path = TESTS_DIR "/"), KVSHM_SYSTEM);
    assert_error_has("models/config.json: cannot open it: No such file");
    write_json(config_path, LLAMA(""));
    assert_int_equal(truncate(config_path, 4096), 0);
    assert_status(READ(.path = folder), KVSHM_INVALID);
    assert_error_has("must be JSON in UTF-8");
    assert_int_equal(truncate(config_path, 17 << 20), 0);
    assert_status(READ(.path = folder), KVSHM_INVALID);
    assert_error_has("config.json: it has over 16 MiB");
}

TEST(bad_options_are_refused)
{
    assert_status(kvshm_model_read(NULL, NULL), KVSHM_INVALID);
    assert_status(READ(.path = NULL), KVSHM_INVALID);
    write_json(config_path, LLAMA(""));
    assert_status(READ(3, folder, .n_stages = 2), KVSHM_INVALID);
    assert_error_has("2 stages do not divide 3 ranks");
    assert_status(READ(5, folder, .n_stages = 5), KVSHM_INVALID);
    assert_error_has("of its 4 layers, stage 4 would have none");
    assert_status(READ(.path = folder, .kv_bytes = 1000), KVSHM_NEVER_FITS);
}

TEST(a_bom_crlf_and_pythons_nan_and_infinity_change_nothing)
{
    write_json(config_path,
               "\xef\xbb\xbf" LLAMA(",\r\n'limits':[NaN,Infinity,-Infinity]\r\n") "\r\n");
    assert_ok(READ(.path = config_path));
    assert_int_equal(model->token_bytes, 4 * 2 * 768 * 2);
}

TEST(modelopts_file_counts_only_if_no_kv_type_is_given)
{
    write_json(config_path, LLAMA(""));
    write_json(modelopt_path, "{'quantization':{'kv_cache_quant_algo':'NVFP4'}}");
    assert_status(READ(.path = config_path), KVSHM_INVALID);
    assert_error_has("hf_quant_config.json beside it: kv_cache_quant_algo is \"NVFP4\"");
    assert_ok(READ(.path = config_path, .kv_type = "fp8_e5m2"));
    assert_string_equal(model->kv_type, "fp8_e5m2");
    write_json(modelopt_path, "{'quantization':{'kv_cache_quant_algo':null}}");
    assert_ok(READ(.path = config_path));
    assert_string_equal(model->kv_type, "bf16");
    unlink(modelopt_path);
}

TEST(a_group_is_replicated_only_if_every_rank_has_the_same_kv)
{
    static const struct {
        const char *path;
        uint32_t n_ranks;
        uint32_t flags;
    } cases[] = {
        {TESTS_DIR "/deepseek-v3.2", 8, KVSHM_GROUP_REPLICATED},
        {TESTS_DIR "/gemma-3-1b", 4, KVSHM_GROUP_REPLICATED},
        {TESTS_DIR "/llama-3.1-70b", 16, 0}, /* each head is on only two of the ranks */
        {TESTS_DIR "/qwen3-next-80b", 4, 0},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_ok(READ(cases[i].n_ranks, cases[i].path, .kv_bytes = GIB));
        for (uint32_t g = 0; g < model->layout->pool->n_groups; g++)
            assert_int_equal(model->layout->pool->groups[g].flags, cases[i].flags);
    }
}

TEST(a_pipeline_is_sized_by_its_largest_stage)
{
    /* The stages have 27, 27 and 26 layers, and each rank 4 heads of 128 elements. */
    assert_ok(READ(6, TESTS_DIR "/llama-3.1-70b", .n_stages = 3, .kv_bytes = GIB));
    assert_int_equal(model->token_bytes, 27 * 2 * 4 * 128 * 2);
    assert_int_equal(model->layout->n_stages, 3);
    assert_int_equal(model->layout->pool->n_blocks, GIB / (16 * model->token_bytes));
}

TEST(the_pools_own_options_overrule_the_models)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .block_tokens = 16, .max_seq_tokens = 4096};

    assert_ok(READ(.path = TESTS_DIR "/qwen3-next-80b", .pool = &pool));
    assert_null(model->layout);
    pool.n_blocks = 100;
    assert_ok(READ(.path = TESTS_DIR "/qwen3-next-80b", .pool = &pool));
    assert_int_equal(model->max_seq_tokens, 262144);
    assert_int_equal(model->layout->pool->max_seq_tokens, 4096);
    assert_int_equal(model->layout->pool->n_blocks, 100);
    assert_int_equal(model->layout->places[0].block_tokens, 544);
}

static int make_folder(void **state __attribute__((unused)))
{
    if (!mkdtemp(folder))
        return -1;
    snprintf(config_path, sizeof(config_path), "%s/config.json", folder);
    snprintf(modelopt_path, sizeof(modelopt_path), "%s/hf_quant_config.json", folder);
    return 0;
}

static int remove_folder(void **state __attribute__((unused)))
{
    kvshm_model_free(model);
    unlink(config_path);
    unlink(modelopt_path);
    return rmdir(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_model_that_is_not_known_for_sure_is_refused_with_the_reason),
        CASE(a_file_that_is_missing_huge_or_binary_is_refused_by_its_path),
        CASE(bad_options_are_refused),
        CASE(a_bom_crlf_and_pythons_nan_and_infinity_change_nothing),
        CASE(modelopts_file_counts_only_if_no_kv_type_is_given),
        CASE(a_group_is_replicated_only_if_every_rank_has_the_same_kv),
        CASE(a_pipeline_is_sized_by_its_largest_stage),
        CASE(the_pools_own_options_overrule_the_models),
    };

    return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
