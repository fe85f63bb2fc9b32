from fusebench.cli import main

main()
