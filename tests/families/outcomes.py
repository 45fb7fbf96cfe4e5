"""What becomes of each type of language model in transformers 5.27. Types with no tiny model are in no list."""

_IN_BOTH = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bamba bart beam bert bert-generation big_bird bigbird_pegasus
biogpt bitnet blenderbot blenderbot-small codegen cohere cohere2 cohere2_moe ctrl cwm dbrx deepseek_v2 deepseek_v3
deepseek_v32 diffllama doge dots1 electra ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 flex_olmo
flint fuyu gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe
glm4_moe_lite glm_moe_dsa got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe
granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
inkling2_loop_text inkling2_text inkling_text internlm3 iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 laguna
lara_mini lfm2 lfm2_moe lfm3 llama llama4 llama4_text mamba2 marian mbart mellum minicpm3 minicpm5_moe minimax
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral moshi moss_transcribe_diarize nanochat nemotron
nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe pegasus persimmon phi phi3 phi4_multimodal phimoe plbart
qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next recurrent_gemma roc_bert
roformer sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma whisper xglm youtu zamba
zamba2 zaya
"""
_INLINE_ONLY = """
bloom falcon falcon_mamba gemma3n_text git gpt_neo gpt_neox_japanese hrm_text hy_v4 longcat_flash mamba megatron-bert
modernbert-decoder mpt mvp openai-gpt qwen4 qwen4_moe qwen4_moe_text qwen4_text rembert rwkv trocr xlm xlstm
"""
_IN_NEITHER = """
camembert cpmant data2vec-text deepseek_v4 dory emu3 ergo mllama prophetnet roberta roberta-prelayernorm xlm-roberta
xlm-roberta-xl xlnet xmod
"""

WORKING = {"cross_attention": set(_IN_BOTH.split()), "inline": {*_IN_BOTH.split(), *_INLINE_ONLY.split()}}
TESTED = WORKING["inline"] | set(_IN_NEITHER.split())
