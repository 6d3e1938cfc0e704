"""The sweep shows each bug with the fewest faults, at the earliest request."""

APP = """
def patient():
    for attempt in range(3):
        try:
            return ask()
        except openai.APIError as error:
            last = error
    return last.reason
"""


def test_a_lasting_fault_is_shrunk_to_the_count_that_it_takes(sweep):
    result = sweep("def test_it(): app.patient()", "server_error", app=APP)
    shown = result.stdout.str().partition("With server_error 3 times, from request 1 on:\n")[2]
    assert shown.startswith("ERROR unexpected-error")
    # The runs made for shrinking are in neither the table nor the counts.
    result.stdout.fnmatch_lines(["1 test swept in 2 runs*"])
