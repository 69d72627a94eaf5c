package txn

import (
	"context"
	"fmt"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/record"
)

// DeleteIf deletes the Lease, provided that unwanted holds for it at the moment of deletion. It reports
// whether this call deleted it. A Lease that waits for a finalizer has been deleted already.
func (l Lease) DeleteIf(ctx context.Context, from View, unwanted func(View) bool) (deleted bool, _ Facts, _ error) {
	nonce := chance.From(ctx).Nonce()
	marked := func(v View) bool {
		by, _ := v.MarkedBy()
		return by == nonce
	}
	var before record.Record
	decide := func(v View, _ Facts) (*record.Write, error) {
		_, anothers := v.MarkedBy()
		switch {
		case !v.Exists || v.Terminating:
			return nil, nil
		case marked(v):
			return v.Delete(), nil
		case anothers && v.UntilExpired(v.Holdings[0]) > 0, !unwanted(v):
			return nil, nil
		case v.Fake():
			before = v.Record
			return v.MarkForDelete(nonce, v.Now), nil
		}
		return v.Delete(), nil
	}
	res, err := l.Run(ctx, Brief(), from, decide)
	if marked(res.View) && err == nil {
		res, err = l.Run(ctx, Brief(), res.View, decide)
	}
	if marked(res.View) && err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), RequestTimeout)
		defer cancel()
		_, _ = l.Store.Write(ctx, l.Key, res.Unmark(before)) // If this fails too, the hold expires.
	}
	return err == nil && res.Source == Written && !res.Exists, res.Facts, err
}

// DeleteIfUnused deletes a free Lease that nobody waits for, and that has no word of a dead holder. from is
// the View that a release ended on.
func (l Lease) DeleteIfUnused(ctx context.Context, from View) error {
	_, _, err := l.DeleteIf(ctx, from, func(v View) bool {
		return v.Free() && !v.IsName() && len(v.Queue().Entries) == 0 && v.Abandoned() == ""
	})
	if err != nil {
		return fmt.Errorf("the Lease is free, but was not deleted: %w", err)
	}
	return nil
}

// Settle follows the end of a share with the write that the spec may still need, and returns the last View.
// If that fails, the spec expires by itself.
func (l Lease) Settle(ctx context.Context, from View) View {
	if from.Source < Observed || from.Settle(from.Now) == nil {
		return from
	}
	res, _ := l.Run(ctx, Brief(), from, func(v View, _ Facts) (*record.Write, error) { return v.Settle(v.Now), nil })
	return res.View
}
