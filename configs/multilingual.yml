# The run that ships with the package as `multilingual`: one model for 43 languages.
architecture: disentangled
context_dim: 320
context_layers: 3
mlp_dim: 256
dropout: 0.1
tasks: [labels, upos, feats, lemmas, segmentation]
limit_dev: 1000
limit_segmenter: 400
epochs: 3
segmenter_epochs: 5
batchsize: 64
learning_rate: 0.003
weight_decay: 0.05
treebank: [
  af_afribooms, be_hse, ca_ancora, cs_cac, cy_ccg, da_ddt, de_gsd, el_gud, en_ewt, es_gsd,
  fa_seraji, fi_tdt, fr_gsd, ga_idt, gd_arcosg, he_iahltwiki, hr_set, hy_armtdp, id_gsd,
  is_modern, it_markit, ja_gsd, ka_glc, ko_kaist, la_llct, lt_alksnis, lv_lvtb, mr_ufal,
  nl_alpino, no_bokmaal, pt_bosque, ro_rrt, ru_gsd, sk_snk, sl_ssj, sr_set, sv_talbanken,
  th_tud, tr_boun, ug_udt, uk_parlamint, vi_vtb, zh_gsdsimp
]
