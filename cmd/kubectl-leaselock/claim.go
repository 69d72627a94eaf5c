package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/leaselock/leaselock"
)

func (in *invocation) claim() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "claim NAME --holder HOLDER (--ttl D | --no-expiry) [--limit N] [--reason R] [--data K=V]",
		Short: "Take a lock under a name that outlives this command, or renew it",
		Args:  oneLease, ValidArgsFunction: in.completeLease,
	}
	flags := cmd.Flags()
	holder := flags.String("holder", "", "the name to hold it under")
	ttl := flags.Duration("ttl", 0, "how long it lasts unless it is claimed again")
	noExpiry := flags.Bool("no-expiry", false, "make it last until it is unclaimed")
	limit := flags.Int("limit", 0, "take one of `N` permits, from 1 to 64")
	reason := flags.String("reason", "", "what others are shown as the reason")
	pairs := flags.StringArray("data", nil, "a `KEY=VALUE` to store with the claim; may be repeated")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		opts := []leaselock.Option{leaselock.WithReason(*reason)}
		switch {
		case *holder == "":
			return errNoHolder
		case *noExpiry == flags.Changed("ttl"):
			return usageError("say how long the claim lasts: give one of --ttl and --no-expiry")
		case *noExpiry:
			opts = append(opts, leaselock.WithoutExpiry())
		default:
			opts = append(opts, leaselock.WithTTL(*ttl))
		}
		if flags.Changed("limit") {
			opts = append(opts, leaselock.WithLimit(*limit))
		}
		if len(*pairs) > 0 {
			data, err := parseData(*pairs)
			if err != nil {
				return err
			}
			opts = append(opts, leaselock.WithData(data))
		}
		if err := in.connect(cmd.Context()); err != nil {
			return err
		}
		claimed, err := in.locks.Claim(cmd.Context(), in.key(args[0]), *holder, opts...)
		if err != nil {
			return withReason(err)
		}
		return in.report(leaseOf(claimed), fmt.Sprintf("is claimed by %q", *holder))
	}
	return cmd
}

var errNoHolder = usageError("say whose claim it is, with --holder")

func parseData(pairs []string) (map[string]string, error) {
	data := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, usageError("--data %q is not of the form KEY=VALUE", pair)
		}
		data[key] = value
	}
	return data, nil
}

// withReason adds the holder's reason to a refusal.
func withReason(err error) error {
	if held := (*leaselock.HeldError)(nil); errors.As(err, &held) && held.Reason != "" {
		return fmt.Errorf("%w (%s)", err, held.Reason)
	}
	return err
}

func (in *invocation) unclaim() *cobra.Command {
	cmd := &cobra.Command{
		Use: "unclaim NAME --holder HOLDER", Short: "End a holder's claim",
		Args: oneLease, ValidArgsFunction: in.completeLease,
	}
	holder := cmd.Flags().String("holder", "", "the name that it was claimed under")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *holder == "" {
			return errNoHolder
		}
		if err := in.connect(cmd.Context()); err != nil {
			return err
		}
		key := in.key(args[0])
		if err := in.locks.Unclaim(cmd.Context(), key, *holder); err != nil {
			return withReason(err)
		}
		return in.report(leaseOf(leaselock.Status{Key: key}), fmt.Sprintf("is not claimed by %q", *holder))
	}
	return cmd
}
