dataset_kwargs: null
callbacks: null
teacher_prompt_template: null
router_aux_loss_coef: null
xtoken_projection_matrix_path: null
