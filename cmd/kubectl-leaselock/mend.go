package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/leaselock/leaselock"
)

const risk = `The holder is not stopped. The next waiter enters at once, and the holder may go on working until its next
renewal, or for good if it is stuck. Only a resource that checks fencing tokens is safe from that. If the holder is a
running process, stopping it is safer.`

func release(flags *pflag.FlagSet) func(context.Context, *invocation) error {
	holder := flags.String("holder", "", "end only this holder's hold; needed where there are several shares")
	slot := flags.Int("slot", 0, "end only the share in this slot, where one holder has several")
	yes := flags.BoolP("yes", "y", false, "do not ask")
	return func(ctx context.Context, in *invocation) error {
		seen, err := in.inspect(ctx)
		if err != nil {
			return err
		}
		if seen.Holder == "" || seen.Holder == "none" && registeredName(seen) != "" {
			return in.report(seen, nil, "is not held")
		}
		chosen := slices.DeleteFunc(slices.Clone(holdsOf(seen)), func(s leaselock.Status) bool {
			return flags.Changed("holder") && s.Holder != *holder || flags.Changed("slot") && (s.Limit == 0 || s.Slot != *slot)
		})
		switch {
		case len(chosen) == 0:
			return fmt.Errorf("%v has no such hold: see describe %s", seen.Key, seen.Key.Name)
		case len(chosen) > 1:
			return fmt.Errorf("%v has %d such shares: choose one with --holder or --slot", seen.Key, len(chosen))
		}

		if err := printTable(os.Stderr, append([][]string{{"Lease:", seen.Key.String()}}, holdOf(chosen[0]).rows()...)); err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "\n%s\n", risk)
		if !*yes && !confirmed() {
			return errors.New("nothing was released: answer y, or pass --yes")
		}
		if err := in.locks.ForceRelease(ctx, chosen[0]); err != nil {
			return err
		}
		return in.report(seen, chosen, fmt.Sprintf("no longer has that hold of %q", chosen[0].Holder))
	}
}

func confirmed() bool {
	fmt.Fprint(os.Stderr, "End this hold? [y/N] ")
	answer, err := bufio.NewReader(os.Stdin).ReadString('\n')
	if err != nil {
		fmt.Fprintln(os.Stderr)
	}
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}

// report prints the outcome of release. As JSON, that is the Lease with the hold that was ended.
func (in *invocation) report(seen leaselock.Status, ended []leaselock.Status, text string) error {
	if in.output == "" {
		_, err := fmt.Println(seen.Key, printable(text))
		return err
	}
	seen.Holder, seen.Shares = "", ended
	return printJSON(leaseOf(seen))
}

func prune(flags *pflag.FlagSet) func(context.Context, *invocation) error {
	idle, parseSelector := flags.Duration("idle", 0, "how long a Lease must have been free or expired, such as 24h"), selectorFlag(flags)
	return func(ctx context.Context, in *invocation) error {
		selector, err := parseSelector()
		if err == nil && !flags.Changed("idle") {
			err = usageError("say how long a Lease must have been idle, such as --idle 24h")
		}
		if err == nil {
			err = in.noArguments()
		}
		if err == nil {
			err = in.connect()
		}
		if err != nil {
			return err
		}
		n, err := in.locks.Prune(ctx, in.namespace, selector, *idle)
		switch {
		case err != nil && n > 0:
			return fmt.Errorf("pruned %d, and then: %w", n, err)
		case err != nil:
			return err
		case in.output != "":
			return printJSON(pruned{n})
		}
		_, err = fmt.Printf("pruned %d in %s\n", n, in.namespace)
		return err
	}
}
