from tritonbench_attn.compiler import machine_code as mc
from tritonbench_attn.compiler.analysis import score_tiles


def sass(*lines):
    return mc.parse_sass("\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(lines)))


def test_only_innermost_working_loops_are_found():
    code = sass(
        "MOV R0, R1",  # the outer loop
        "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4]",  # the inner loop
        "@!P0 BRA 0xa0",
        "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24",
        "MUFU.EX2 R1, R1",
        "@P1 BRA.U !UP0, 0x10",
        "@P2 BRA 0x0",
        "IADD3 R0, R0, 0x1, RZ",  # a loop that does no work
        "@P3 BRA 0x70",
        "EXIT",
        "BRA 0x30",  # a barrier's retry
    )
    assert mc.innermost_loops(code) == [code[1:6]]


def test_amd_loops():
    listing = (
        "\ts_mov_b32 s0, 0\n.LBB0_1: ; header\n\tv_mfma_f32_32x32x8_f16 v[0:15], v[16:17]\n"
        "\t.loc 1 2 3\n\tv_exp_f32_e32 v0, v0\n\ts_cbranch_scc1 .LBB0_1\n\ts_endpgm\n"
    )
    code = mc.parse_gcn(listing)
    assert mc.innermost_loops(code) == [code[1:4]]


def test_spills_are_the_bytes_stored():
    code = sass("STL [R1], R2", "@P0 STL.128 [R1+0x10], R4", "STL.U8 [R1], R2", "LDL.64 R2, [R1]")
    assert mc.spilled_bytes(code) == 21


def test_serialised_wgmma():
    product = "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24"
    assert mc.serialises_wgmma(sass(*[f"{product}, gsb0"] * 8))
    assert not mc.serialises_wgmma(sass(*[product] * 7, f"{product}, gsb0"))


def test_score_tiles_are_those_inside_loops():
    ttir = """
    %a = math.exp2 %x : tensor<256x256xf32>
    scf.for %i = %c0 to %n step %c1 {
      %b = math.exp2 %x : tensor<128x64xf32>
      %c = math.exp %x : tensor<128x64xf32>
      %d = math.exp2 %x : tensor<128x1xf32>
    }
    %e = math.exp2 %x : tensor<512x512xf32>
    """
    assert score_tiles(ttir) == {(128 * 64, 2)}
