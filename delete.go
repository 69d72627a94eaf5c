package leaselock

import (
	"context"
	"fmt"

	"github.com/leaselock/leaselock/internal/record"
)

// deleteIf deletes the Lease, starting from v, provided that unwanted holds for it at the moment of
// deletion. It reports whether this call deleted it.
func (x *exchange) deleteIf(ctx context.Context, v view, unwanted func(view) bool) (bool, error) {
	nonce := newNonce()
	var before record.Record
	decide := func(v view) (*record.Write, error) {
		by, doomed := v.DoomedBy()
		switch {
		case !v.Exists:
			return nil, nil
		case doomed && by == nonce:
			return v.Delete(), nil
		case doomed && x.untilExpired(v) > 0, !unwanted(v):
			return nil, nil
		case v.Fake():
			before = v.Record
			return v.Doom(nonce, x.now().Stamp), nil
		}
		return v.Delete(), nil
	}
	v, err := x.run(ctx, v, decide)
	if by, _ := v.DoomedBy(); by == nonce && err == nil {
		v, err = x.run(ctx, v, decide)
	}
	if by, _ := v.DoomedBy(); by == nonce && err != nil {
		_, _ = x.write(context.WithoutCancel(ctx), v.Spare(before)) // If this fails too, the hold expires.
	}
	return err == nil && v.source == written && !v.Exists, err
}

// tidy carries out WithDeleteOnRelease, given the view that a release ended on.
func (x *exchange) tidy(ctx context.Context, v view) error {
	if !x.deleteOnRelease {
		return nil
	}
	if _, err := x.deleteIf(ctx, v, func(v view) bool { return v.Free() && len(v.Queue().Waiters) == 0 }); err != nil {
		return fmt.Errorf("the Lease is free, but was not deleted: %w", err)
	}
	return nil
}
