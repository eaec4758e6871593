from kthena.cli import main

main()
