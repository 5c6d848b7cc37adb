/* Written by tests/runtime/fit_maths.py, which says what each polynomial fits. Do not edit. */

SG_INLINE f32 sg_erfcx_fitf(f32 x) {
    f32 square = x * x, odd = 0.086222224f, p = 0.035900816f;
    odd = SG_FMAF(SG_FMAF(SG_FMAF(odd, square, -0.15283237f), square, 0.19552499f), square, -0.34402072f);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, square, -0.10943608f), square, 0.20744777f), square, -0.2915396f);
    p = SG_FMAF(odd, x, p);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, 1.1178844f), x, -1.3743213f), x, 1.0215827f);
    return p;
}

SG_INLINE f64 sg_erfcx_fit(f64 x) {
    f64 square = x * x, odd = 0.1723783085957546, p = 0.06315994407959555;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.3432196406935609), square, 0.2544478571774713), square, -0.007680386965295178);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.14872845109340954), square, 0.13104205192080992), square, -0.018427872023879844);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.08886807321874422), square, 0.14793801046725719), square, -0.16974681367264244);
    odd = SG_FMA(SG_FMA(odd, square, 0.1977991716489737), square, -0.3441705902293822);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, -0.2093036515804465), square, 0.2835702736177798), square, -0.18390809808532668);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.0027227421186033856), square, 0.1191015314727911), square, -0.13203782591977153);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.06993558187745558), square, 0.017598221675516876), square, -0.10717389686817559);
    p = SG_FMA(SG_FMA(p, square, 0.20733392217443614), square, -0.2915378520550341);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 1.1178883702242033), x, -1.3743213688276212), x, 1.021582705242023);
    return p;
}

SG_INLINE f32 sg_log_fitf(f32 x) {
    f32 p = 0.29870808f;
    p = SG_FMAF(SG_FMAF(p, x, 0.39977583f), x, 0.66666776f);
    return p;
}

SG_INLINE f64 sg_log_fit(f64 x) {
    f64 p = 0.14795733556408855;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.1531407598875911), x, 0.1818356314740951), x, 0.22222198600432094);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.2857142874206116), x, 0.3999999999941656), x, 0.6666666666666734);
    return p;
}

SG_INLINE f32 sg_gammaln_fitf(f32 x) {
    f32 square = x * x, odd = 0.09295654f, p = -0.08822872f;
    odd = SG_FMAF(SG_FMAF(SG_FMAF(odd, square, 0.033054456f), square, 0.0664936f), square, 0.08513192f);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, square, -0.03848237f), square, -0.06981869f), square, -0.093076184f);
    p = SG_FMAF(p, square, -0.15080656f);
    p = SG_FMAF(odd, x, p);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, 0.128327f), x, -0.43787968f), x, 0.48312894f);
    return p;
}

SG_INLINE f64 sg_gammaln_fit(f64 x) {
    f64 square = x * x, odd = 0.23696224931719784, p = -0.06389164931069938;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.2577392112842782), square, 0.1870988901167251), square, -0.03656295682240825);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, 0.03919556756821937), square, 0.025858157737429742), square, 0.03188051305931346);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, 0.03619133222262254), square, 0.042327783358807526), square, 0.05091572174709732);
    odd = SG_FMA(SG_FMA(odd, square, 0.0638281210000708), square, 0.08530564280833092);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.004117633816135078), square, -0.029934282817815787), square, -0.02506538490989769);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, -0.0286335819673253), square, -0.032452301362415704), square, -0.03726725323811262);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, -0.04382694819214488), square, -0.053194673503662186), square, -0.06769490482321645);
    p = SG_FMA(SG_FMA(p, square, -0.09321052269263705), square, -0.15080363092805993);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.12832292192819128), x, -0.43787968774291824), x, 0.4831289505409809);
    return p;
}

SG_INLINE f32 sg_stirling_fitf(f32 x) {
    f32 p = 0.0007356731f;
    p = SG_FMAF(SG_FMAF(p, x, -0.002776068f), x, 0.08333332f);
    return p;
}

SG_INLINE f64 sg_stirling_fit(f64 x) {
    f64 p = -0.00877283339562501;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.004780144919239298), x, -0.0018375059248362385), x, 0.0008393571732823065);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, -0.0005951961470939154), x, 0.0007936503972076163), x, -0.0027777777760805743);
    p = SG_FMA(p, x, 0.0833333333333312);
    return p;
}

SG_INLINE f32 sg_psi_fitf(f32 x) {
    f32 square = x * x, odd = -0.5471506f, p = 0.69644403f;
    odd = SG_FMAF(SG_FMAF(SG_FMAF(odd, square, -0.17063184f), square, -0.21130066f), square, -0.14081527f);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, square, 0.46439528f), square, 0.5579785f), square, 0.7049071f);
    p = SG_FMAF(odd, x, p);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, -0.0184663f), x, 1.578604f), x, 1.3434486f);
    return p;
}

SG_INLINE f64 sg_psi_fit(f64 x) {
    f64 square = x * x, odd = -0.662005148612034, p = 1.3338108095584487;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.20861174975472901), square, -0.3181214122262106), square, -0.3001594732825627);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.29095041147964573), square, -0.27987103553941034), square, -0.2640705208089619);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.2408732175790054), square, -0.20414673451076387), square, -0.14112084565364066);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, -0.11607797407602802), square, 0.5626784820859806), square, 0.3931716855414405);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.4292387748999254), square, 0.436047104687749), square, 0.44959028872643286);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.46874761019245337), square, 0.49901097534740696), square, 0.555800931818197);
    p = SG_FMA(p, square, 0.7049607537720146);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, -0.018462090451173193), x, 1.5786036332351432), x, 1.3434486370812682);
    return p;
}

SG_INLINE f32 sg_psi_tail_fitf(f32 x) {
    f32 p = -0.0035356132f;
    p = SG_FMAF(SG_FMAF(p, x, 0.008318518f), x, -0.08333319f);
    return p;
}

SG_INLINE f64 sg_psi_tail_fit(f64 x) {
    f64 p = -0.4655375042616661;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.2373458591702557), x, -0.07174709861515793), x, 0.02065578120297357);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, -0.00756506249888728), x, 0.004166504143322805), x, -0.003968252549017134);
    p = SG_FMA(SG_FMA(p, x, 0.00833333332720221), x, -0.08333333333332417);
    return p;
}

SG_INLINE f32 sg_tri_gamma_fitf(f32 x) {
    f32 p = -0.00045045937f;
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, 0.016791267f), x, -0.017570956f), x, -0.027274141f);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, 0.155376f), x, 0.58137536f), x, 1.1352918f);
    return p;
}

SG_INLINE f64 sg_tri_gamma_fit(f64 x) {
    f64 square = x * x, odd = 0.5998267304110443, p = 0.46557538797674825;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.2347501016713971), square, 0.08896685432768563), square, -0.01579599189366778);
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.013202724121552918), square, 0.012837146399142909), square, -0.0022924843437698945);
    odd = SG_FMA(odd, square, -0.017477713112153924);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.0785957592521862), square, -0.07046840278390681), square, -0.01753780224928849);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.02258786772052297), square, -0.0024257738938650696), square, -0.011066818550348854);
    p = SG_FMA(SG_FMA(p, square, 0.017958863612056238), square, -0.02730780313417014);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.1553742923676083), x, 0.5813755718934825), x, 1.1352918229484612);
    return p;
}

SG_INLINE f64 sg_sin_fit(f64 x) {
    f64 p = 1.5896884257221655e-10;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, -2.505075986019437e-08), x, 2.7557313704942147e-06), x, -0.00019841269829853206);
    p = SG_FMA(SG_FMA(p, x, 0.008333333333322486), x, -0.16666666666666632);
    return p;
}

SG_INLINE f64 sg_cos_fit(f64 x) {
    f64 p = -1.1359917222177206e-11;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 2.087572899288214e-09), x, -2.755731439926015e-07), x, 2.48015872896669e-05);
    p = SG_FMA(SG_FMA(p, x, -0.001388888888887447), x, 0.0416666666666666);
    return p;
}

SG_INLINE f32 sg_arctan_fitf(f32 x) {
    f32 p = -0.05139337f;
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, x, 0.1016408f), x, -0.14175852f), x, 0.19994295f);
    p = SG_FMAF(p, x, -0.33333236f);
    return p;
}

SG_INLINE f64 sg_arctan_fit(f64 x) {
    f64 square = x * x, odd = -0.027464789501311038, p = 0.010136820437764444;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, -0.05122736278303852), square, -0.06663837745080979), square, -0.09090896437247165);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 0.04188453258353996), square, 0.05858472301427584), square, 0.07692076735691533);
    p = SG_FMA(p, square, 0.11111110667893397);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, -0.14285714276591738), x, 0.1999999999990567), x, -0.33333333333332993);
    return p;
}

SG_INLINE f64 sg_short_log_fit(f64 x) {
    f64 p = 0.23617601816546285;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.28534979207899674), x, 0.400003859669088), x, 0.6666666524006594);
    p = SG_FMA(p, x, 2.0000000000084235);
    return p;
}

SG_INLINE f64 sg_short_exp_fit(f64 x) {
    f64 p = 0.00019775124742168568;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.001394822826740668), x, 0.008333561430901474), x, 0.041666224757772034);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.16666665122649293), x, 0.5000000104773005), x, 1.000000000243833);
    p = SG_FMA(p, x, 0.9999999999615666);
    return p;
}

SG_INLINE f64 sg_long_log_fit(f64 x) {
    f64 p = 0.1319633749782515;
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.13256816900777732), x, 0.1538675736238647), x, 0.18181784366588344);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.22222222519926782), x, 0.2857142857009957), x, 0.40000000000002256);
    return p;
}

SG_INLINE f64 sg_long_exp_fit(f64 x) {
    f64 square = x * x, odd = 2.092562395625553e-09, p = 2.5111838025754766e-08;
    odd = SG_FMA(SG_FMA(SG_FMA(odd, square, 2.7557238926291957e-07), square, 2.480158736470124e-05), square, 0.0013888888888865438);
    p = SG_FMA(SG_FMA(SG_FMA(p, square, 2.7557235586085346e-06), square, 0.0001984126989543359), square, 0.008333333333317561);
    p = SG_FMA(odd, x, p);
    p = SG_FMA(SG_FMA(SG_FMA(p, x, 0.0416666666666667), x, 0.16666666666666682), x, 0.5);
    return p;
}
