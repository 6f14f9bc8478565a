from scripts.op_table import PAGE, current_page


def test_the_table_of_ops_is_current():
    assert "`dot_general`" in current_page()
    assert PAGE.read_text() == current_page(), "run: python scripts/op_table.py"
