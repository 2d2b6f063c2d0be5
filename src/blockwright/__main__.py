from blockwright.cli import main

main()
