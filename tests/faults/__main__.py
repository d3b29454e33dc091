from tests.faults.long_form import main

main()
