model:
  '@class': Model
  '@variables':
    out_bias:
      '@class': np.ndarray
      '@is_variable': true
      '@version': 1
      dtype: float64
      value:
      - - - -0.10891472790742324
        - - -0.8037318485206766
        - - 1.0801634125378852
    out_std:
      '@class': np.ndarray
      '@is_variable': true
      '@version': 1
      dtype: float64
      value:
      - - - 1.0
        - - 1.0
        - - 1.0
  '@version': 2
  atom_exclude_types: []
  descriptor:
    '@class': Descriptor
    '@variables':
      davg:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - - 0.0040510711188434636
            - 0.0
            - 0.0
            - 0.0
          - - 0.07320061956565609
            - 0.0
            - 0.0
            - 0.0
          - - 0.06143732469489967
            - 0.0
            - 0.0
            - 0.0
          - - 0.002836536511352106
            - 0.0
            - 0.0
            - 0.0
          - - 0.07192197728267404
            - 0.0
            - 0.0
            - 0.0
          - - 0.0015991729523571975
            - 0.0
            - 0.0
            - 0.0
          - - 0.07579510023564281
            - 0.0
            - 0.0
            - 0.0
          - - 0.05127587232620781
            - 0.0
            - 0.0
            - 0.0
          - - 0.09291042207970063
            - 0.0
            - 0.0
            - 0.0
          - - 0.0066082496724074735
            - 0.0
            - 0.0
            - 0.0
          - - 0.08413172796123833
            - 0.0
            - 0.0
            - 0.0
          - - 0.006669000876710141
            - 0.0
            - 0.0
            - 0.0
          - - 0.03443099788041252
            - 0.0
            - 0.0
            - 0.0
        - - - 0.04302987319478333
            - 0.0
            - 0.0
            - 0.0
          - - 0.09660620807840703
            - 0.0
            - 0.0
            - 0.0
          - - 0.0562231842228457
            - 0.0
            - 0.0
            - 0.0
          - - 0.025886459317093227
            - 0.0
            - 0.0
            - 0.0
          - - 0.0241675714094345
            - 0.0
            - 0.0
            - 0.0
          - - 0.08881183206591799
            - 0.0
            - 0.0
            - 0.0
          - - 0.02258694284173244
            - 0.0
            - 0.0
            - 0.0
          - - 0.01245547058352835
            - 0.0
            - 0.0
            - 0.0
          - - 0.02883307570075776
            - 0.0
            - 0.0
            - 0.0
          - - 0.05861230648127328
            - 0.0
            - 0.0
            - 0.0
          - - 0.05540905021732678
            - 0.0
            - 0.0
            - 0.0
          - - 0.08097107759127778
            - 0.0
            - 0.0
            - 0.0
          - - 0.05604759520061858
            - 0.0
            - 0.0
            - 0.0
        - - - 0.028842121443121052
            - 0.0
            - 0.0
            - 0.0
          - - 0.04128963426808927
            - 0.0
            - 0.0
            - 0.0
          - - 0.08181209709709104
            - 0.0
            - 0.0
            - 0.0
          - - 0.06265064624197535
            - 0.0
            - 0.0
            - 0.0
          - - 0.09590776426974423
            - 0.0
            - 0.0
            - 0.0
          - - 0.03694044110916809
            - 0.0
            - 0.0
            - 0.0
          - - 0.055261151052128726
            - 0.0
            - 0.0
            - 0.0
          - - 0.05939242016131683
            - 0.0
            - 0.0
            - 0.0
          - - 0.084829120827506
            - 0.0
            - 0.0
            - 0.0
          - - 0.014547353818653175
            - 0.0
            - 0.0
            - 0.0
          - - 0.04065103367481267
            - 0.0
            - 0.0
            - 0.0
          - - 0.0909958961662297
            - 0.0
            - 0.0
            - 0.0
          - - 0.004306688856820418
            - 0.0
            - 0.0
            - 0.0
      dstd:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
          - - 0.15
            - 0.15
            - 0.15
            - 0.15
        - - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
        - - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
          - - 0.3
            - 0.3
            - 0.3
            - 0.3
    '@version': 2
    activation_function: gelu
    axis_neuron: 3
    embeddings:
      '@class': NetworkCollection
      '@version': 1
      ndim: 1
      network_type: embedding_network
      networks:
      - '@class': EmbeddingNetwork
        '@version': 2
        activation_function: gelu
        bias: true
        in_dim: 1
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.519967219599439
              - -0.39148156945040835
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.10040783587396829
              - 0.09899928290547604
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.4152978498910761
                - 0.11729699929812333
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -1.5178221853486225
              - -0.389831675457267
              - 0.5258203821633552
              - 0.5781114675661243
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09974821445960316
              - 0.10036802071307996
              - 0.10006048235495515
              - 0.10149239893248381
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.40561643792581764
                - 0.38901017165932467
                - -0.24123712058519808
                - -0.239290562487296
              - - -0.19242165820058485
                - -0.6446937516016866
                - 0.37822418644596645
                - -0.42606083853195215
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        neuron:
        - 2
        - 4
        precision: float64
        resnet_dt: true
      - '@class': EmbeddingNetwork
        '@version': 2
        activation_function: gelu
        bias: true
        in_dim: 1
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 1.997129388578394
              - 0.49108638114636477
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09967309469026159
              - 0.09832770820382582
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.6323094720567954
                - -0.030595162181459568
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.14899450253838098
              - 1.1202272861439284
              - 0.05923265948515132
              - -1.046896630577061
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09911045270157134
              - 0.10031593671348948
              - 0.10161111463183171
              - 0.09973215898285231
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.1611191702733993
                - 0.23836874406687372
                - -0.46831031339596757
                - -0.4326153864471751
              - - -0.03218431793493337
                - -0.21726619610085524
                - 0.3848358153318436
                - 0.15894363707935916
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        neuron:
        - 2
        - 4
        precision: float64
        resnet_dt: true
      - '@class': EmbeddingNetwork
        '@version': 2
        activation_function: gelu
        bias: true
        in_dim: 1
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.7786810609958515
              - -0.10841737536635855
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09913001299598612
              - 0.09835097688024134
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.13827736711862557
                - -0.6552118896292984
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.23270414222729804
              - -0.3392886984793616
              - -0.15625173922284974
              - 0.9826623031162496
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.10051710844705015
              - 0.10016318402524356
              - 0.09869198971226625
              - 0.10084539454226572
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.34027458601202276
                - -0.20609291473607785
                - -0.5577787905369204
                - 0.5472434798001691
              - - -0.122374484258745
                - -0.11821014059394482
                - 0.3597233025712961
                - -0.12655922565464042
          '@version': 2
          activation_function: gelu
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        neuron:
        - 2
        - 4
        precision: float64
        resnet_dt: true
      ntypes: 3
    env_mat:
      protection: 0.0
      rcut: 3.3
      rcut_smth: 1.0
      use_exp_switch: false
    env_protection: 0.0
    exclude_types: []
    neuron:
    - 2
    - 4
    precision: float64
    rcut: 3.3
    rcut_smth: 1.0
    resnet_dt: true
    sel:
    - 2
    - 8
    - 3
    set_davg_zero: false
    spin: null
    trainable: true
    type: se_e2_a
    type_map:
    - A
    - B
    - C
    type_one_side: true
  fitting:
    '@class': Fitting
    '@variables':
      aparam_avg: null
      aparam_inv_std: null
      bias_atom_e:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - 0.3194142202523809
        - - -0.35891330853862047
        - - -1.9016352983759945
      case_embd: null
      fparam_avg: null
      fparam_inv_std: null
    '@version': 4
    activation_function: tanh
    atom_ener: null
    default_fparam: null
    dim_case_embd: 0
    dim_descrpt: 12
    dim_out: 1
    exclude_types: []
    layer_name: null
    mixed_types: false
    nets:
      '@class': NetworkCollection
      '@version': 1
      ndim: 1
      network_type: fitting_network
      networks:
      - '@class': FittingNetwork
        '@version': 1
        activation_function: tanh
        bias_out: true
        in_dim: 12
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.13901025233259645
              - -0.5516337751734838
              - -1.041244142259451
              - -0.5075296459312106
              - -0.3779117545155137
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.9232575969932053
                - 0.03869281803566256
                - -0.08856625314539793
                - -0.24597730796847497
                - 0.13561759033115983
              - - 0.027461061000050385
                - -0.22240686619450664
                - -0.42039025786984324
                - -0.07056143340748487
                - -0.04274303337250634
              - - 0.16154146817084428
                - -0.05014911368959684
                - -0.11773200725417547
                - -0.3626774411985069
                - -0.3510023314067964
              - - -0.1509609055954382
                - 0.13629326501835456
                - -0.21088010371263854
                - -0.027398075114345076
                - 0.21826395995077283
              - - 0.020069543131229106
                - 0.08434968739873693
                - -0.010451139338519476
                - 0.12873917653688835
                - -0.4896890498416411
              - - 0.37497459930094235
                - 0.019318052704182152
                - 0.3665017460683867
                - -0.11091548072723764
                - 0.18205747204422523
              - - 0.023027394064461023
                - 0.14328343423120832
                - 0.5961643437056589
                - 0.0703083067815346
                - 0.302423447782015
              - - 0.2518899744959332
                - 0.42651069120923946
                - -0.19293711769521213
                - -0.20314818592060777
                - 0.1900341423331921
              - - -0.10493767961703199
                - -0.13380496725689917
                - -0.06280671046716313
                - -0.07544247325475743
                - 0.3168421560379814
              - - -0.08003314428041225
                - -0.060811167787399104
                - -0.21819790793209387
                - 0.133804834044731
                - 0.15087367979146885
              - - 0.372331151412906
                - -0.05584537539277937
                - 0.2887530782227354
                - -0.19945996337677835
                - -0.10930217852439367
              - - -0.3186665436128388
                - 0.10489983125736975
                - -0.14394249070722967
                - -0.42181278422419716
                - 0.015421074521561584
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.47380619134292257
              - 0.3912319919654408
              - -0.726907146785369
              - -0.8182535707940223
              - -0.10744121160778418
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09924544515652205
              - 0.10023652161294534
              - 0.09992324624746021
              - 0.101056449282378
              - 0.10068150114278832
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.05337260536385372
                - 0.7893095165846483
                - 0.10146750020477836
                - -0.07382069876495147
                - -0.049906208789190866
              - - 0.13920694268407685
                - 0.17288646920139744
                - 0.19417177418429363
                - -0.24360246237209826
                - 0.2751854797025152
              - - 0.4201478494578695
                - -0.5180712872213497
                - -0.06046142567704595
                - -0.4688142500317172
                - -0.8738568809019925
              - - -0.16989341023698443
                - -0.24304566774226685
                - -0.1426724141105585
                - -0.3334006993671281
                - 0.2956326142653607
              - - -0.29078211029181533
                - 0.38314560365399564
                - -0.4314685894513315
                - 0.26153727274597066
                - 0.23244982168063325
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.35323769361581336
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.6305932999093083
              - - -0.5811646604680618
              - - 0.5775269724978325
              - - -0.5181493655868133
              - - -0.18096953124418916
          '@version': 2
          activation_function: none
          bias: true
          precision: float64
          resnet: false
          trainable: true
          use_timestep: false
        neuron:
        - 5
        - 5
        out_dim: 1
        precision: float64
        resnet_dt: true
      - '@class': FittingNetwork
        '@version': 1
        activation_function: tanh
        bias_out: true
        in_dim: 12
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.5801520397816852
              - 0.2183397517540061
              - 0.6322948734294618
              - -1.2325630538939718
              - -1.6765708630944571
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.017352314732112736
                - 0.14720310538804773
                - 0.47572773011357916
                - 0.00031596646404621036
                - -0.13550860350528923
              - - 0.15384859703103163
                - 0.11818787063867733
                - -0.06158600567403501
                - -0.4870815513644453
                - -0.19685319557739395
              - - 0.08192978432712876
                - -0.10714518011895828
                - 0.08777721065561374
                - 0.22323254882616986
                - 0.15607251350165952
              - - 0.16677538079984955
                - -0.0013400071764343212
                - 0.09078580861782601
                - -0.26384018559049166
                - 0.2869577472770737
              - - 0.38759648642200056
                - 0.20017573449477916
                - 0.01423188599782598
                - -0.16724024664212628
                - -0.2908177732374415
              - - -0.4666909692174526
                - 0.046608135364862545
                - -0.19135749542003197
                - -0.16627686818896376
                - -0.05703127342518913
              - - 0.011511858368093318
                - 0.6677069251548918
                - 0.10760619975940285
                - 0.2430394529786177
                - 0.4098037264457036
              - - -0.24636359967765722
                - 0.3364218838271475
                - 0.11067707355056153
                - 0.08033728704781166
                - 0.2588321106982571
              - - 0.05461507377706712
                - -0.3541664977011702
                - -0.10938472426053861
                - -0.3306010859261678
                - -0.030011259574268957
              - - 0.02940065534163466
                - 0.17223006790662773
                - -0.051171600404949794
                - -0.10157172815073098
                - 0.02967584137897946
              - - 0.0784868224358598
                - -0.12629628392058181
                - 0.24572434105420476
                - 0.3820585158391311
                - 0.3378618031344395
              - - 0.27691527349595313
                - 0.33423500856963106
                - -0.41120156601604735
                - -0.328767065299308
                - -0.013528499957853157
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 2.035857293881496
              - -0.8187125418368343
              - 0.6866433728450526
              - 0.9705027568348695
              - 0.12686094029923037
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.09950962875683882
              - 0.09894854895520344
              - 0.09970802649780709
              - 0.09815189545126998
              - 0.0995090598279838
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.10815796403015614
                - -0.4799555040151957
                - -0.37826135121735166
                - 0.13137595372730343
                - 0.06097995151204434
              - - 0.14121635667523746
                - -0.5087325214343784
                - -0.3545656272835048
                - -0.18057204843597693
                - 0.39956201265527475
              - - -0.04598637744750579
                - -0.34688514742963045
                - -0.029140871166970606
                - -0.16758123044929524
                - -0.3169527885558962
              - - -0.07906898275023203
                - -0.48309068282748985
                - -0.060930828237814254
                - -0.08400467382380657
                - -0.10277115424434935
              - - 0.15507891125281112
                - -0.10930154597617814
                - -0.3502393558385178
                - -0.40343310853638636
                - 0.04919350887445903
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.46109593986941455
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.8843691134705474
              - - 0.2709020339962802
              - - 0.7555528517186771
              - - -0.08952517575206656
              - - 0.14017745941412116
          '@version': 2
          activation_function: none
          bias: true
          precision: float64
          resnet: false
          trainable: true
          use_timestep: false
        neuron:
        - 5
        - 5
        out_dim: 1
        precision: float64
        resnet_dt: true
      - '@class': FittingNetwork
        '@version': 1
        activation_function: tanh
        bias_out: true
        in_dim: 12
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.5539880437921603
              - 0.4970777044791623
              - 1.2241773566940113
              - 0.26575700422628334
              - 0.5896223617745653
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.05875119701333036
                - 0.3931256452086557
                - 0.2497687209597806
                - 0.21921150088022606
                - 0.14006483940540157
              - - -0.24063194783620523
                - -0.15658049134764065
                - -0.49715814811378356
                - -0.18704377897515873
                - 0.034311528118463504
              - - -0.32874552423087
                - -0.22581911759502207
                - -0.6014068546452432
                - -0.06763539560442745
                - 0.23169944739564202
              - - 0.14519361099138947
                - 0.055360484323766605
                - -0.015341371667861562
                - 0.32501803941747576
                - 0.003942464014137415
              - - -0.004551825932287223
                - -0.31946139492046494
                - -0.004153998061102774
                - 0.06979230001703841
                - -0.31490126333449947
              - - -0.17015562489054709
                - -0.10065853808805406
                - 0.10574585504145173
                - -0.20101202541156937
                - -0.22931321690493733
              - - -0.2928153222399777
                - 0.17614089731749796
                - -0.10256100315897457
                - -0.3262848912649726
                - 0.2673535622558618
              - - -0.01892898412406023
                - 0.10444639965911928
                - -0.27872795193149
                - 0.2850721470070044
                - -0.11141102912993561
              - - -0.13359731455280796
                - -0.029803090812434544
                - -0.4328495620540394
                - 0.7564757083286389
                - 0.22587336941510266
              - - -0.07955441127245695
                - -0.04271043047682708
                - -0.12894465024908655
                - 0.17375342583056227
                - 0.2179221364228675
              - - 0.07053435580376882
                - -0.33035361330577534
                - -0.0848431972311747
                - -0.015420776339818419
                - -0.2193128862244891
              - - 0.12499291640094878
                - -0.1885931411024146
                - 0.1934899414197094
                - -0.4977709137612597
                - -0.13884772224264905
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.07138111757470392
              - -0.5954113451718204
              - 0.7975427286795762
              - 0.5948415313090049
              - -1.5143873841052993
            idt:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.10180458973635229
              - 0.09985514420462444
              - 0.10109166853782489
              - 0.09843104731956852
              - 0.10030885482945766
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.39946189509947483
                - 0.568215394862792
                - 0.20476780963903618
                - 0.10458099583236673
                - 0.09887505062784653
              - - 0.010255505981914496
                - -0.3350794027558151
                - 0.34538975989335535
                - 0.4080930271093223
                - -0.31156641377179084
              - - -0.06967174916653882
                - -0.19910491561389326
                - 0.04034986984301208
                - 0.3858542289028425
                - -0.23287240508795434
              - - -0.04630539399848869
                - -0.4010241407680563
                - 0.17042306136004717
                - -0.04248272094455096
                - 0.07595738872573862
              - - -0.06789511452801357
                - 0.36818511246804775
                - -0.15336575331153274
                - -0.1297799957832263
                - 0.1387724585770715
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: true
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.7218256783090089
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.05812530512122571
              - - -0.13417019175606534
              - - -0.5449312877194411
              - - -0.008489639746636692
              - - -0.2671410283405003
          '@version': 2
          activation_function: none
          bias: true
          precision: float64
          resnet: false
          trainable: true
          use_timestep: false
        neuron:
        - 5
        - 5
        out_dim: 1
        precision: float64
        resnet_dt: true
      ntypes: 3
    neuron:
    - 5
    - 5
    ntypes: 3
    numb_aparam: 0
    numb_fparam: 0
    precision: float64
    rcond: null
    resnet_dt: true
    spin: null
    tot_ener_zero: false
    trainable:
    - true
    - true
    - true
    type: ener
    type_map:
    - A
    - B
    - C
    use_aparam_as_mask: false
    var_name: energy
  pair_exclude_types: []
  preset_out_bias: null
  rcond: null
  type: standard
  type_map:
  - A
  - B
  - C
software: deepmd-kit
time: '2026-12-25 07:26:56.440641+00:00'
version: 3.2.0
